"""No pooling at all: for compute-sanitizer, and as a baseline."""

from __future__ import annotations

from bridges._cuda import memory, presence
from bridges._libraries import session
from bridges._libraries.plugin import InstallingManager
from bridges._pool.options import SourceKind
from bridges._pool.pool import Pool
from bridges._pool.source import Region, Source

__all__ = ["DirectNumbaManager", "DirectPool"]


class DirectPool(Pool):
    """One `cuMemAlloc` and one `cuMemFree` for each block, which is freed as it is released."""

    def __init__(self) -> None:
        session.watch()
        super().__init__()

    def _source_kind(self) -> SourceKind:
        return SourceKind("direct", _DirectSource)


class _DirectSource(Source):
    def __init__(self, device: int) -> None:
        name = "the driver, with no cache, since compute-sanitizer is attached"
        super().__init__(device, name if presence.UNDER_SANITIZER else "direct", caches=False)

    def take(self, nbytes: int, on_legacy: bool) -> Region:
        return Region(self, memory.allocate(nbytes), nbytes)

    def give(self, region: Region, on_legacy: bool) -> None:
        memory.free(region.ptr)


class DirectNumbaManager(InstallingManager):
    """For `cuda.set_memory_manager`. It installs a DirectPool when Numba first needs memory."""

    _pool_class = DirectPool


_numba_memory_manager = DirectNumbaManager  # This is what NUMBA_CUDA_MEMORY_MANAGER looks for.
