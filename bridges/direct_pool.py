"""No pooling at all: for compute-sanitizer, and as a baseline."""

from __future__ import annotations

from typing import Any

from bridges._clients import session
from bridges._clients.numba.manager import NumbaManager
from bridges._core.driver import memory
from bridges._core.lane import Usage
from bridges._core.pool import Pool
from bridges._core.streams import Stream

__all__ = ["DirectNumbaManager", "DirectPool"]


class DirectPool(Pool):
    """One `cuMemAlloc` and one `cuMemFree` for each block, which is freed as it is released."""

    _name = "direct"
    _holds = _merges = _stream_ordered = False

    def __init__(self) -> None:
        session.watch()
        super().__init__()

    def _take(self, nbytes: int, device: int, stream: Stream) -> tuple[int, object]:
        return memory.allocate(nbytes), None

    def _give(self, ptr: int, nbytes: int, handle: Any, device: int) -> None:
        memory.free(ptr)

    def _usage(self, device: int) -> Usage:
        lane = self._lanes.get(device)
        taken = lane.taken_bytes if lane else 0
        return Usage(reserved=taken, used=taken)


class DirectNumbaManager(NumbaManager):
    """For `cuda.set_memory_manager`. It installs a DirectPool when Numba first needs memory."""

    _pool_class = DirectPool


_numba_memory_manager = DirectNumbaManager  # what NUMBA_CUDA_MEMORY_MANAGER looks for
