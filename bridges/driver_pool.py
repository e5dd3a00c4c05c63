"""A pool over the CUDA driver's default stream-ordered pool, which PyTorch can share."""

from __future__ import annotations

import sys
from typing import Any

from bridges._cuda import api
from bridges._cuda.context import gpus
from bridges._cuda.memory import StreamOrderedPool
from bridges._cuda.streams import LEGACY
from bridges._libraries import session
from bridges._libraries.plugin import InstallingManager
from bridges._libraries.torch import backend
from bridges._pool.options import SourceKind
from bridges._pool.pool import Pool
from bridges._pool.source import Region, Source, Terms, Usage

__all__ = ["DriverNumbaManager", "DriverPool"]


class DriverPool(Pool):
    """Takes blocks from `cuMemAllocAsync`'s pool. It needs neither CuPy nor RMM."""

    def __init__(self) -> None:
        session.watch()
        super().__init__()

    def _source_kind(self) -> SourceKind:
        return DRIVER


def _draws_on(thing: object) -> bool:
    """CuPy's asynchronous pool makes itself the device's. A view of RMM's may be of any pool."""
    if type(thing).__name__ == "CudaAsyncViewMemoryResource":
        view: Any = thing
        api.start()
        pools = (StreamOrderedPool(device).handle for device in range(api.device_count))
        return int(view.pool_handle()) in map(int, pools)
    return thing is StreamOrderedPool or type(thing).__name__ == "MemoryAsyncPool"


class _DriverSource(Source):
    def __init__(self, device: int) -> None:
        super().__init__(device, "driver")
        self._pool = StreamOrderedPool(device)
        self._pool.open_to_peers()
        gpus[device].uses_drivers_pool = True
        self._rmm_view: Any = None

    def rmm_resource(self) -> Any:
        """Through this, RMM reaches the same memory without calling Python."""
        if self._rmm_view is None:
            mr = sys.modules["rmm"].mr
            view = mr.CudaAsyncViewMemoryResource(self._pool.handle)
            self._rmm_view = mr.StatisticsResourceAdaptor(view)
        return self._rmm_view

    def bytes_through_rmm(self) -> int:
        """The driver cannot tell these from PyTorch's, so RMM counts them itself."""
        return 0 if self._rmm_view is None else int(self._rmm_view.allocation_counts.current_bytes)

    def take(self, nbytes: int, on_legacy: bool) -> Region:
        stream = LEGACY if on_legacy else gpus[self.device].stream.handle
        return Region(self, self._pool.allocate(nbytes, stream), nbytes, early=True)

    def give(self, region: Region, on_legacy: bool) -> None:
        self._pool.free(region.ptr, LEGACY if on_legacy else gpus[self.device].stream.handle)

    def trim(self) -> None:
        self._pool.trim()

    def usage(self) -> Usage:
        figures = "RESERVED_MEM_CURRENT", "USED_MEM_CURRENT", "USED_MEM_HIGH"
        reserved, used, most_used = [self._pool.read(figure) for figure in figures]
        if self.terms.is_standby:
            # What JAX has there is not shared with the pool, and so is not the pool's to count.
            ours = self.taken_bytes + self.bytes_through_rmm()
            reserved, used = reserved - max(0, used - ours), ours
        # The driver counts no allocations, so we can only see that the amount in use has moved.
        return Usage(reserved, used, most_used, activity=(used - self.taken_bytes, most_used))

    def store(self) -> object:
        return int(self._pool.handle)

    def has_room(self, nbytes: int, on_legacy: bool) -> bool:
        """The driver joins idle pages into whatever size is asked for."""
        return True

    def restart_peak(self) -> None:
        if backend.current() != backend.ASYNC:  # PyTorch's own peak would be read from this mark.
            self._pool.restart_peak()

    def follow(self, terms: Terms) -> Source:
        self.terms = terms
        if terms.is_resting or terms.is_standby:
            self._pool.stop_keeping()
        else:
            self._pool.keep_idle_memory()
        return self

    def close(self) -> None:
        """This pool's memory outlives a reset of the device."""
        self._pool.stop_keeping()


DRIVER = SourceKind("driver", _DriverSource, _draws_on)


class DriverNumbaManager(InstallingManager):
    """For `cuda.set_memory_manager`. It installs a DriverPool when Numba first needs memory."""

    _pool_class = DriverPool


_numba_memory_manager = DriverNumbaManager  # This is what NUMBA_CUDA_MEMORY_MANAGER looks for.
