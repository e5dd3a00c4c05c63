"""The set-ups that bridges is compared with."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import cupy
from numba import cuda

import bridges

BUILT_IN, CUPY_PLUGIN, RMM_PLUGIN = "defaults", "CuPy-pool plugin", "RMM's plugins"
LEAN_PLUGIN = "the same, lean"
PEERS = BUILT_IN, CUPY_PLUGIN, LEAN_PLUGIN, RMM_PLUGIN
PLAIN, FLOOR = "install()", "floor"
POOLS = {
    PLAIN: "auto",
    "CupyPool": "cupy",
    "RmmPool": "rmm",
    "TorchPool": "torch",
    "DriverPool": "driver",
}


class UsualCupyPlugin(cuda.GetIpcHandleMixin, cuda.HostOnlyCUDAMemoryManager):
    """The plugin that people write by hand, after Numba's tutorial: block, dict and finalizer."""

    interface_version = 1
    lean = False

    def initialize(self) -> None:
        self._pool = cupy.get_default_memory_pool()

    def memalloc(self, size: int) -> Any:
        block = self._pool.malloc(size)
        allocations, ptr = self.allocations, block.ptr
        allocations[ptr] = block
        pointer = cuda.cudadrv.driver.binding.CUdeviceptr(ptr)
        context = self.context if self.lean else cuda.current_context()
        return cuda.MemoryPointer(context, pointer, size, finalizer=lambda: allocations.pop(ptr))

    def get_memory_info(self) -> Any:
        return cuda.MemoryInfo(*cupy.cuda.runtime.memGetInfo())


class LeanCupyPlugin(UsualCupyPlugin):
    """The same without the tutorial's look-up of the context, which it does not need."""

    lean = True


@contextlib.contextmanager
def using(name: str) -> Iterator[None]:
    context = cuda.current_context()
    with contextlib.ExitStack() as undo:
        if name in POOLS:
            bridges.install(POOLS[name])
            undo.callback(bridges.uninstall)
        elif name == FLOOR:  # This has our launch, and plain CuPy for everything else.
            bridges.install("cupy", libraries=["numba"], stream_safe=False)
            undo.callback(bridges.uninstall)
        elif name != BUILT_IN:
            undo.callback(setattr, context, "memory_manager", context.memory_manager)
            manager = {CUPY_PLUGIN: UsualCupyPlugin, LEAN_PLUGIN: LeanCupyPlugin}.get(
                name
            ) or _wire_rmm(undo)
            context.memory_manager = manager(context=context)
            context.memory_manager.initialize()
        yield


def _wire_rmm(undo: contextlib.ExitStack) -> Any:
    import rmm
    from rmm.allocators.cupy import rmm_cupy_allocator
    from rmm.allocators.numba import RMMNumbaManager

    undo.callback(rmm.mr.set_current_device_resource, rmm.mr.get_current_device_resource())
    undo.callback(cupy.cuda.set_allocator, cupy.cuda.get_allocator())
    pool = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), initial_pool_size=0)
    rmm.mr.set_current_device_resource(pool)
    cupy.cuda.set_allocator(rmm_cupy_allocator)
    return RMMNumbaManager
