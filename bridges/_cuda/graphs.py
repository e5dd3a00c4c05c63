"""Stream capture and the graphs that come of it."""

from __future__ import annotations

import ctypes
import threading
import time
from typing import Any

from bridges._cuda import api
from bridges._cuda.api import call

_ACTIVE = 1
_NO_DESTRUCTOR_SYNC = _MOVE = _FREE_ON_RELAUNCH = 1


def is_capturing(stream: int) -> bool:
    """For the default stream, whether any blocking stream is. Asking disturbs no capture."""
    status, capturing = api.quick.cuStreamIsCapturing(stream)
    return bool(capturing) if not status else status == api.CAPTURE_IMPLICIT


def capture_id(stream: int) -> int:
    """A number that all the streams of one capture share, and no later capture has."""
    return int(call("cuStreamGetCaptureInfo", stream)[1])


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
