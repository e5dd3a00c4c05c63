"""Memory that a CUDA graph allocates and frees itself, each time that it runs."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import Any

from bridges._api.install import active_state
from bridges._base import packages
from bridges._base.leak import leak
from bridges._base.sizes import pretty, whole
from bridges._cuda import api
from bridges._cuda.context import gpus
from bridges._cuda.graphs import let_end
from bridges._cuda.streams import handle_of
from bridges._libraries import session
from bridges._pool import recovery
from bridges._pool.block import Block
from bridges._pool.captures import Capture
from bridges._pool.streams import our_capture_here, streams_of
from bridges.errors import StateError, out_of_memory


class _GraphBlock(Block):
    __slots__ = ("_buffer", "_capture", "_graph_pool")
    _buffer: Any
    _capture: Capture
    _graph_pool: GraphPool

    def release(self) -> None:
        if self._buffer is not None and our_capture_here() is not self._capture:
            raise StateError(
                "a GraphPool frees only inside the capture() that allocated. Drop a block that "
                "outlives it; GraphPool.trim() frees that once its graph is closed."
            )
        self._drop()

    def _drop(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        buffer, self._buffer = self._buffer, None
        if buffer is None or exiting():
            return
        with contextlib.suppress(Exception):  # A broken capture reports that itself.
            if our_capture_here() is self._capture:
                buffer.close()
                return
        self._graph_pool._outlived.append((self._capture, buffer))

    def __del__(self) -> None:
        self._drop()


def _figure(name: str, doc: str, resettable: bool = False) -> Any:
    def read(pool: GraphPool) -> int:
        return int(getattr(pool._resource.attributes, name))

    def reset(pool: GraphPool, value: int) -> None:
        if value != 0:
            raise ValueError(f"a high mark can only be reset to 0, not to {value!r}")
        setattr(pool._resource.attributes, name, 0)

    return property(read, reset if resettable else None, doc=doc)


class GraphPool:
    """A device's graph memory, for `capture(pool=...)`. Every call for a device gives the same one.

    A temporary's memory is reused within a replay, and by other graphs on the same stream between
    replays. An array that outlives the capture has memory only from the first launch on.
    """

    device: int
    _resource: Any
    _outlived: list[tuple[Capture, Any]]  # These were dropped after their capture.

    reserved_bytes = _figure("reserved_mem_current", "Taken from the card for graphs.")
    reserved_high_bytes = _figure(
        "reserved_mem_high", "The most reserved. Set to 0 to reset.", True
    )
    used_bytes = _figure("used_mem_current", "Mapped to graphs.")
    used_high_bytes = _figure("used_mem_high", "The most used. Set to 0 to reset.", True)

    def __new__(cls, device: int | None = None) -> GraphPool:
        device = api.checked_device(device)
        session.watch()  # Even with no pool, we must hear when a reset destroys our streams.
        with _lock:
            if device not in _pools:
                pool = super().__new__(cls)
                pool.device, pool._outlived = device, []
                pool._resource = _core().GraphMemoryResource(device)
                _pools[device], recovery.graph_caches[device] = pool, pool.trim
        return _pools[device]

    def allocate(self, nbytes: int, *, stream: Any = None) -> Block:
        """Record an allocation in this thread's `capture()`. `release()` records the free."""
        nbytes, capture = whole(nbytes, "nbytes"), our_capture_here()
        if capture is None or (stream is not None and handle_of(stream) != capture.handle):
            raise StateError(
                "a GraphPool allocates only while its stream is capturing: call this inside "
                "bridges.capture(), with that capture's stream or none"
            )
        return self._take(nbytes, "user")

    def trim(self) -> int:
        """Wait for the device, and give it the graph memory that is idle. Returns the bytes."""
        if streams_of[self.device].captures.are_keeping():
            raise StateError("a GraphPool cannot be trimmed during a capture or defer_cleanup()")
        gpu, before = gpus[self.device], self.reserved_bytes
        with gpu.working():
            gpu.wait_for_all()
            self._free_outlived(gpu.stream.handle)
            gpu.synchronize(gpu.stream.handle)
            self._resource.trim()
        return max(0, int(before - self.reserved_bytes))

    def _free_outlived(self, stream: int) -> None:
        """Free the blocks that were dropped after their capture, if their graph has ended."""
        let_end([capture.life for capture, _ in self._outlived if capture.life.closed])
        for entry in self._outlived[:]:
            capture, buffer = entry
            if capture.life.over():
                self._outlived.remove(entry)
                if capture.was_launched:
                    buffer.close(_core_stream(stream))

    def _take(self, nbytes: int, library: str) -> Block:
        capture, pool = our_capture_here(), active_state().on(self.device)
        assert capture is not None
        if nbytes > pool.card_bytes:
            raise out_of_memory(library, f"{pretty(nbytes)} is more than the whole card")
        if not nbytes:
            return pool.unlisted(Block(), 0, 0, library)
        buffer = self._resource.allocate(nbytes, stream=_core_stream(capture.handle))
        leak(buffer)  # Collecting it would free its memory at once, under the graph.
        block = _GraphBlock()
        block._buffer, block._capture, block._graph_pool = buffer, capture, self
        pool.unlisted(block, int(buffer.handle), nbytes, library)
        return block


def _core() -> Any:
    packages.require("cuda.core")
    return sys.modules["cuda.core"]


def _core_stream(handle: int) -> Any:
    return _core().Stream.from_handle(handle)


_pools: dict[int, GraphPool] = {}
_lock = threading.Lock()
