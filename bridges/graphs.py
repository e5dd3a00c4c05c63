"""CUDA graphs whose memory stays theirs for as long as they can run."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from bridges._api import checking
from bridges._api.graph_pool import GraphPool
from bridges._arrays import numbas
from bridges._arrays.cupy_streams import as_cupy_stream
from bridges._cuda import api, graphs
from bridges._cuda.context import gpus
from bridges._cuda.streams import LEGACY, Stream, as_stream, handle_of
from bridges._pool.installed import installed
from bridges._pool.pauses import let_others_finish
from bridges._pool.streams import streams_of
from bridges.errors import DriverError, StateError

__all__ = ["GraphPool", "capture"]


class Graph:
    """What `capture()` gives. `stream` is the capturing stream, in a form that Numba takes."""

    _executable: Any = None
    _capture: Any = None

    def __init__(self, stream: Any, device: int) -> None:
        self.stream = stream
        self._gpu = gpus[device]
        self._state = "it is still being captured"

    def launch(self, stream: Any = None) -> None:
        """Queue a replay on `stream`, by default the one that it was captured on."""
        if self._executable is None:
            raise StateError(f"this graph cannot be launched: {self._state}")
        if gpus.get(self._gpu.device) is not self._gpu:
            raise StateError("this graph cannot be launched: cuda.close() has reset its device")
        with self._gpu.current():
            graphs.launch(self._executable, handle_of(self.stream if stream is None else stream))
        self._capture.was_launched = True
        if checking.is_on():
            checking.check()

    def close(self) -> None:
        """Let go of the graph. Its memory is free again once its last replay has finished."""
        executable, self._executable = self._executable, None
        if executable is not None:
            self._state, self._capture.life.closed = "it is closed", True
            if api.device_count and gpus.get(self._gpu.device) is self._gpu:
                with self._gpu.current():
                    graphs.destroy(executable)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():
            with contextlib.suppress(DriverError):
                self.close()

    def _end(self, *, keep: bool) -> None:
        self._state = "its capture failed"
        let_others_finish()  # They may have been left a free that this thread made in the capture.
        try:
            with self._gpu.current():
                self._executable = graphs.end_capture(handle_of(self.stream), keep=keep)
        except DriverError as error:
            raise StateError(
                f"the capture failed ({error}). Inside capture(), all work must go to "
                "graph.stream, and nothing may wait for the GPU or copy to the host."
            ) from None
        finally:
            streams_of[self._gpu.device].end_capture_on(handle_of(self.stream))
            if self._executable is None and self._capture:
                self._capture.life.closed = True


@contextlib.contextmanager
def capture(stream: Any = None, *, pool: GraphPool | None = None) -> Iterator[Graph]:
    """Record the work queued on `stream` (by default a new one), to be replayed as one launch.

    Inside, it is CuPy's current stream; give `graph.stream` to Numba's kernels. Every block of
    the pool's that the graph may touch stays out of reuse until the graph is closed or
    collected, and its last replay has finished. With `pool`, the arrays that this thread makes
    inside are in the graph's own memory.
    """
    if pool is not None and not isinstance(pool, GraphPool):
        raise TypeError(f"pool must be a bridges.graphs.GraphPool, not {pool!r}")
    if stream is not None and handle_of(stream) <= LEGACY:
        raise ValueError("the default stream cannot be captured: pass another stream, or None")
    device = api.current_device()
    if installed.pool is None:
        raise StateError(
            "capture() can only keep the pool's memory safe: call bridges.install() first"
        )
    if pool is not None and pool.device != device:
        raise ValueError(f"the GraphPool is of GPU {pool.device}, but GPU {device} is current")
    gpu, numba = gpus[device], numbas.preferred()
    if stream is None:
        stream = numba.module("api").stream()
    result, handle = Graph(numba.stream(stream), device), handle_of(stream)
    with gpu.current():
        if graphs.is_capturing(handle):
            raise StateError("that stream is already being captured")
    streams = streams_of[device]
    with _as_current(as_stream(stream)):
        with streams.beginning_capture(), gpu.current():
            graphs.begin_capture(handle)
        try:
            result._capture = ours = streams.begin_capture(handle)
            ours.is_ours, ours.allocate = True, None if pool is None else pool._take
            yield result
        except BaseException:
            result._end(keep=False)
            raise
        result._end(keep=True)


def _as_current(stream: Stream) -> contextlib.AbstractContextManager[object]:
    return as_cupy_stream(stream) if sys.modules.get("cupy") else contextlib.nullcontext()
