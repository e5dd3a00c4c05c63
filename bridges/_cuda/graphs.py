"""Stream capture and the graphs that come of it."""

from __future__ import annotations

import ctypes
import threading
import time
from typing import Any

from bridges._cuda import api
from bridges._cuda.api import call
from bridges.errors import DriverError

_ACTIVE = 1
_NO_DESTRUCTOR_SYNC = _MOVE = _FREE_ON_RELAUNCH = 1


def is_capturing(stream: int) -> bool:
    """For stream 0, whether any blocking stream is. Asking does not disturb a capture."""
    status, capturing = api.cu.cuStreamIsCapturing(stream)
    return bool(capturing) if not status else status == api.CAPTURE_IMPLICIT


def begin_capture(stream: int) -> None:
    call("cuStreamBeginCapture", stream, api.cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)


def end_capture(stream: int, *, keep: bool) -> Any:
    """End the capture, and return it as an executable graph if it is to be kept."""
    status, graph = api.cu.cuStreamEndCapture(stream)
    if status:
        if keep:
            raise api.failure("cuStreamEndCapture", status)
        return None
    try:
        return call("cuGraphInstantiate", graph, _FREE_ON_RELAUNCH) if keep else None
    finally:
        call("cuGraphDestroy", graph)


def launch(executable: Any, stream: int) -> None:
    call("cuGraphLaunch", executable, stream)


def destroy(executable: Any) -> None:
    call("cuGraphExecDestroy", executable)


class CaptureOrder:
    """Follows a capture, to tell whether it has ever forked onto another stream."""

    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._before: set[int] = set()  # The nodes that the stream's next work will follow.
        self._forked = False

    def is_one_line(self) -> bool:
        """Whether the stream's next work will run after all that has been captured so far."""
        if not self._forked:
            try:
                _, _, graph, last_nodes, *_ = call("cuStreamGetCaptureInfo", self._stream)
                self._walk_back(list(last_nodes or ()))
                self._forked = call("cuGraphGetNodes", graph)[-1] != len(self._before)
            except DriverError:
                self._forked = True
        return not self._forked

    def _walk_back(self, nodes: list[Any]) -> None:
        while nodes:
            node = nodes.pop()
            if int(node) not in self._before:
                self._before.add(int(node))
                if count := call("cuGraphNodeGetDependencies", node)[-1]:
                    nodes += call("cuGraphNodeGetDependencies", node, count)[0]


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new_lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)
_try_lock = _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
_free_lock = _python_api("PyThread_free_lock", None, ctypes.c_void_p)
_UNLOCK = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value


class GraphLife:
    """Tells when the graph that `stream` is capturing can no longer run, whoever owns it.

    CUDA calls a user object's destructor once the graph, every executable made from it and every
    launch of those are gone. It does so on a thread of its own, perhaps while Python is exiting, so
    the destructor is a C function that needs no GIL: it opens a lock, which we poll.
    """

    def __init__(self, stream: int) -> None:
        self.closed = False  # True once its owner has let go, so that the end is near.
        self._lock = None
        state, _, graph, *_ = call("cuStreamGetCaptureInfo", stream)
        if state == _ACTIVE:
            lock = _new_lock()
            _try_lock(lock, 0)
            token = call(
                "cuUserObjectCreate", lock, api.cu.CUhostFn(_UNLOCK), 1, _NO_DESTRUCTOR_SYNC
            )
            # The body of a conditional node may refuse; the enclosing capture then covers it.
            if not api.cu.cuGraphRetainUserObject(graph, token, 1, _MOVE)[0]:
                self._lock = lock
        # Only the thread that takes this may poll `_lock`, since it may then free it.
        self._polling = threading.Lock()

    def over(self) -> bool:
        if self._lock is not None and self._polling.acquire(False):
            try:
                if self._lock is not None and _try_lock(self._lock, 0):
                    lock, self._lock = self._lock, None
                    _free_lock(lock)
            finally:
                self._polling.release()
        return self._lock is None


def let_end(lives: list[GraphLife]) -> None:
    """Give CUDA's thread time to report the graphs that have just ended. The device is idle."""
    began = time.monotonic()
    for life in lives:
        patience = 1.0 if life.closed else 0.002
        while not life.over() and time.monotonic() - began < patience:
            time.sleep(0.0002)
