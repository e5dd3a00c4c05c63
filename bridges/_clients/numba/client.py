"""Swapping Numba's memory manager, also in contexts that already exist."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from bridges._clients.numba import flavour, heap, launch
from bridges._clients.numba.manager import NumbaManager, class_for
from bridges._core import lifetime
from bridges._core.client import Client, clients, may_replace_rmm, outside, through_us
from bridges._core.pool import Pool
from bridges._reports.snapshot import HeapStats, LibraryRecord
from bridges.errors import StateError


class NumbaClient(Client):
    def __init__(self, numba: flavour.Flavour) -> None:
        self._numba = numba
        self._driver: Any = numba.driver
        self._class_before: Any = None
        # Other people's managers, to put back, and any that own the memory of older arrays.
        self._swapped_out: list[Any] = []

    def attach(self, pool: Pool) -> None:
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
        launch.shorten(self._numba)
        for context in contexts:
            old = context.memory_manager
            if not (isinstance(old, ours) and (old._lane is None or old._lane.pool is pool)):
                self._swap(context, ours(context=context))

    def detach(self) -> None:
        driver = self._driver
        built_in = driver.NumbaCUDAMemoryManager
        launch.restore(self._numba)
        if _is_ours(driver._memory_manager):
            driver._memory_manager = self._class_before or built_in
        for context in self._numba.contexts():
            if isinstance(context.memory_manager, NumbaManager):
                earlier = self._swapped_out_of(context.device.id)
                theirs = [manager for manager in earlier if not isinstance(manager, NumbaManager)]
                old = theirs[-1] if theirs else (self._class_before or built_in)(context=context)
                self._swap(context, old)
                old.initialize()

    def status(self, pool: Pool, device: int) -> LibraryRecord:
        contexts = [c for c in self._numba.contexts() if c.device.id == device]
        manager = type(contexts[0].memory_manager) if contexts else self._driver._memory_manager
        if _is_ours(manager):
            return through_us(pool)
        return outside(f"it has left: its memory manager was set to {manager!r} after install()")

    def forget(self, device: int) -> None:
        for context in self._numba.contexts():
            manager = context.memory_manager
            if context.device.id == device and isinstance(manager, NumbaManager):
                manager._lane = None
        # Numba resets only the manager in place. The others would free stale addresses later.
        for manager in self._swapped_out_of(device):
            self._swapped_out.remove(manager)
            with contextlib.suppress(Exception):  # under a sticky error, as Numba's own reset will
                manager.reset()

    def empty_cache(self) -> None:
        for context in self._numba.contexts():
            if queue := getattr(context.memory_manager, "deallocations", None):
                queue.clear()

    def heap_stats(self, device: int) -> HeapStats | None:
        return heap.read(self._numba, device)

    def _may_replace(self, manager: Any, pool: Pool) -> bool:
        if _is_ours(manager) or manager in ("default", self._driver.NumbaCUDAMemoryManager):
            return True
        module = manager if isinstance(manager, str) else manager.__module__
        return module == "rmm.allocators.numba" and may_replace_rmm(pool)

    def _swap(self, context: Any, new: Any) -> None:
        """The two share one queue of frees, so that `defer_cleanup` covers older arrays too."""
        old = context.memory_manager
        new.deallocations = queue = old.deallocations
        queue.memory_capacity = 0  # older arrays are given back as they die, not ten at a time
        queue.clear()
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


def make_client(name: str) -> Client:
    numba = flavour.named(name)
    original = numba.driver.Device.reset

    # The plugin's own reset() cannot tell cuda.close() from Context.reset(), and is not called at
    # all for the devices that only other libraries have used.
    @functools.wraps(original)
    def reset(device: Any) -> None:
        lifetime.before_reset(device.id)
        try:
            original(device)
        finally:
            numba.earlier_counters.clear()

    numba.driver.Device.reset = reset
    # Without this, Numba asks the driver how large an array's memory is, and hears of the slab.
    array_base = numba.module("cudadrv.devicearray").DeviceNDArrayBase
    array_base._cuda_memsize_ = size = functools.cached_property(lambda array: array.gpu_data.size)
    size.__set_name__(array_base, "_cuda_memsize_")
    if {flavour.NUMBA, flavour.MLIR} <= {name, *clients}:
        flavour.introduce()
    return NumbaClient(numba)
