"""Swapping Numba's memory manager, also in contexts that already exist."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from bridges._arrays import numbas
from bridges._cuda.context import gpus
from bridges._libraries import patches
from bridges._libraries.cudf import may_replace_rmm
from bridges._libraries.numba import heap
from bridges._libraries.numba.manager import NumbaManager, class_for, serves_another
from bridges._libraries.numba.replacements import Replacements
from bridges._pool import lifetime
from bridges._pool.device import pools_with_regions
from bridges._pool.library import Library, outside, registry, through_us
from bridges._pool.source import ANYWHERE
from bridges._pool.state import PoolState
from bridges._pool.uses import expose
from bridges._reports.snapshot import HeapStats, LibraryRecord
from bridges.errors import StateError


class NumbaLibrary(Library):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._numba = numba = numbas.named(name)
        self._driver: Any = numba.driver
        self._class_before: Any = None
        if not hasattr(self._driver, "_memory_manager"):
            raise AttributeError("its driver module has no _memory_manager")
        # Other people's managers, to put back, and any that own the memory of older arrays.
        self._swapped_out: list[Any] = []
        with patches.feature(self, "going on after cuda.close()"):
            patches.wrap(self._driver.Device, "reset", self._reset_device)
        with patches.feature(self, "an array's own size in device_memory_size()"):
            # Without this, Numba asks the driver how large the memory is, and hears of the slab.
            array_base = numba.module("cudadrv.devicearray").DeviceNDArrayBase
            size = functools.cached_property(lambda array: array.gpu_data.size)
            size.__set_name__(array_base, "_cuda_memsize_")
            array_base._cuda_memsize_ = size
        self._replacements = Replacements(self, numba)
        if {numbas.NUMBA, numbas.MLIR} <= {name, *registry}:
            with patches.feature(self, "numba-cuda's arrays in numba-cuda-mlir's kernels"):
                numbas.introduce()

    def attach(self, pool: PoolState) -> None:
        driver, contexts = self._driver, self._numba.contexts()
        chosen = driver._memory_manager or driver.config.CUDA_MEMORY_MANAGER
        for theirs in (chosen, *(type(context.memory_manager) for context in contexts)):
            if not self._may_replace(theirs, pool):
                raise StateError(
                    f"Numba's memory manager was set to {theirs!r}, which bridges would drop. Stop "
                    f'setting it, or leave "{self._numba.name}" out of libraries=.'
                )
        if not _is_ours(chosen):
            self._class_before = driver._memory_manager
        driver._memory_manager = ours = class_for(pool)
        self._replacements.apply(pool.options)
        for context in contexts:
            old = context.memory_manager
            if not isinstance(old, ours) or serves_another(old, pool):
                self._swap(context, ours(context=context))

    def detach(self) -> None:
        driver = self._driver
        built_in = driver.NumbaCUDAMemoryManager
        self._replacements.undo()
        self._stop_following()
        if _is_ours(driver._memory_manager):
            driver._memory_manager = self._class_before or built_in
        for context in self._numba.contexts():
            if isinstance(context.memory_manager, NumbaManager):
                earlier = self._swapped_out_of(context.device.id)
                theirs = [manager for manager in earlier if not isinstance(manager, NumbaManager)]
                old = theirs[-1] if theirs else (self._class_before or built_in)(context=context)
                self._swap(context, old)

    def status(self, pool: PoolState, device: int) -> LibraryRecord:
        contexts = [c for c in self._numba.contexts() if c.device.id == device]
        manager = type(contexts[0].memory_manager) if contexts else self._driver._memory_manager
        if _is_ours(manager):
            return through_us(pool)
        return outside(f"it has left: its memory manager was set to {manager!r} after install()")

    def forget(self, device: int) -> None:
        self._replacements.forget_contexts()
        # Numba resets only the manager in place. The others would free stale addresses later.
        for manager in self._swapped_out_of(device):
            self._swapped_out.remove(manager)
            with contextlib.suppress(Exception):  # It fails under a sticky error.
                manager.reset()

    def empty_cache(self, device: int) -> int:
        for context in self._numba.contexts():
            queue = getattr(context.memory_manager, "deallocations", None)
            if queue and context.device.id == device:
                queue.clear()
        return 0

    def raise_faults(self) -> None:
        if self._replacements.checked is not None:
            self._replacements.checked.raise_any()

    def heap_stats(self, device: int) -> HeapStats | None:
        return heap.read(self._numba, device)

    def _stop_following(self) -> None:
        """We no longer see its launches, and it may have a copy of any array's address."""
        for pool in pools_with_regions.copy():
            for block in pool.blocks():
                if block.library == self.name:
                    expose(block, ANYWHERE)

    def _reset_device(self, original: Callable[..., None], device: Any, *args: Any) -> None:
        """The plugin's own `reset` cannot tell `cuda.close()` from `Context.reset()`.

        Nor is it called at all for the devices that only other libraries have used.
        """
        lifetime.before_reset(device.id)
        try:
            original(device, *args)
        finally:
            self._numba.earlier_counters.clear()

    def _may_replace(self, manager: Any, pool: PoolState) -> bool:
        if _is_ours(manager) or manager in ("default", self._driver.NumbaCUDAMemoryManager):
            return True
        module = manager if isinstance(manager, str) else manager.__module__
        return module == "rmm.allocators.numba" and may_replace_rmm(pool)

    def _swap(self, context: Any, new: Any) -> None:
        """The two share one queue of frees, so that `defer_cleanup` covers older arrays too."""
        old = context.memory_manager
        new.deallocations = queue = old.deallocations
        queue.memory_capacity = gpus[context.device.id].total_bytes
        with gpus[context.device.id].current():  # This thread may never have used the device.
            queue.clear()
            if not isinstance(new, NumbaManager):
                new.initialize()
        self._swapped_out = [
            manager
            for manager in (*self._swapped_out, old)
            if manager is not new and (not _is_ours(type(manager)) or manager.allocations)
        ]
        context.memory_manager = new

    def _swapped_out_of(self, device: int) -> list[Any]:
        return [manager for manager in self._swapped_out if manager.context.device.id == device]


def _is_ours(manager: Any) -> bool:
    if isinstance(manager, str):
        return manager.startswith("bridges.")
    return isinstance(manager, type) and issubclass(manager, NumbaManager)
