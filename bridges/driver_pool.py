"""A pool over the CUDA driver's default stream-ordered pool, which PyTorch can share."""

from __future__ import annotations

import sys
from typing import Any

from bridges._clients import session, torch
from bridges._clients.numba.manager import NumbaManager
from bridges._core import captures
from bridges._core.driver.context import gpus
from bridges._core.driver.memory import StreamOrderedPool
from bridges._core.lane import Usage
from bridges._core.pool import Pool
from bridges._core.streams import LEGACY, Stream

__all__ = ["DriverNumbaManager", "DriverPool"]


class DriverPool(Pool):
    """Takes blocks from `cuMemAllocAsync`'s pool. It needs neither CuPy nor RMM."""

    _name = "driver"
    _survives_reset = True

    def __init__(self) -> None:
        session.watch()
        super().__init__()
        self._pools: dict[int, StreamOrderedPool] = {}
        self._views: dict[int, Any] = {}

    def _take(self, nbytes: int, device: int, stream: Stream) -> tuple[int, object]:
        gpu = gpus[device]
        if stream is not gpu.stream:
            return self._pools[device].allocate(nbytes, stream.handle), stream
        if not self._meets_natives(nbytes, device):
            return self._pools[device].allocate(nbytes, stream.handle), None
        ptr = self._pools[device].allocate(nbytes, LEGACY)
        try:
            gpu.link(LEGACY, stream.handle)
        except BaseException:
            self._pools[device].free(ptr, LEGACY)
            raise
        return ptr, None

    def _give(self, ptr: int, nbytes: int, handle: Stream | None, device: int) -> None:
        gpu = gpus[device]
        stream = (handle or gpu.stream).handle
        if handle is None and self._meets_natives(nbytes, device):
            gpu.link(stream, LEGACY)
            stream = LEGACY
        self._pools[device].free(ptr, stream)

    def _meets_natives(self, nbytes: int, device: int) -> bool:
        """Whether to take or give a block on the default stream, where PyTorch and RMM work.

        The driver would sooner grow than wait for a free on another stream. For a block too large
        to hold, which costs a barrier anyway, we would sooner wait.
        """
        lane = self._lanes.get(device)
        return bool(lane and nbytes > lane.holding.limit and captures.may_fence())

    def _trim(self, device: int) -> None:
        gpu = gpus[device]
        everything = self._options.stream_safe and captures.may_fence()
        gpu.synchronize(None if everything else gpu.stream.handle)  # only finished frees count
        self._pools[device].trim()

    def _usage(self, device: int) -> Usage:
        figures = ("RESERVED_MEM_CURRENT", "USED_MEM_CURRENT", "USED_MEM_HIGH")
        return Usage(*map(self._pools[device].read, figures))

    def _restart_peak(self, device: int) -> None:
        if not torch.uses_the_drivers_pool():  # its max_memory_allocated() reads the same mark
            self._pools[device].restart_peak()

    def _open(self, device: int) -> None:
        self._pools[device] = StreamOrderedPool(device)

    def _draws_on(self, source: object) -> bool:
        return source is StreamOrderedPool or type(source).__name__ in (
            "MemoryAsyncPool",
            "CudaAsyncViewMemoryResource",
        )

    def _rmm_resource(self, device: int) -> Any:
        if self._lanes[device].limit is not None:
            return None  # native allocations would not meet it
        if device not in self._views:
            mr = sys.modules["rmm"].mr
            self._views[device] = mr.CudaAsyncViewMemoryResource(self._pools[device].handle)
        return self._views[device]


class DriverNumbaManager(NumbaManager):
    """For `cuda.set_memory_manager`. It installs a DriverPool when Numba first needs memory."""

    _pool_class = DriverPool


_numba_memory_manager = DriverNumbaManager  # what NUMBA_CUDA_MEMORY_MANAGER looks for
