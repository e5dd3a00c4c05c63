"""Numba's memory-manager plugin over a pool."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

from bridges._clients import session
from bridges._clients.numba import flavour, heap
from bridges._core.driver import memory
from bridges._core.holding import pause
from bridges._core.lane import Lane
from bridges._core.pinned import CACHE_BYTES, pinned
from bridges._core.pool import Pool
from bridges.errors import StateError


class NumbaManager:
    """Serves Numba from the installed pool, after installing a `_pool_class` if that is not one.

    Either Numba may instantiate it, so the base class is picked by the context that it is given.
    """

    interface_version = 1
    _pool_class: ClassVar[type[Pool]] = Pool
    _lane: Lane | None = None

    def __new__(cls, *, context: Any) -> Any:
        kind: Any = cls
        return object.__new__(kind if context is None else _with_base(kind, flavour.of(context)))

    def __init__(self, *, context: Any) -> None:
        if context is not None:
            self._base().__init__(context=context)
            self._flavour = flavour.of(context)
            self._pointer_class, self._library = self._flavour.PooledPointer, self._flavour.name
            self._context = context
            self._device = int(getattr(context.device, "id", context.device))
        elif any(numba.contexts() for numba in flavour.imported()):
            # This is set_memory_manager() trying us out. It ignores contexts that exist; we don't.
            session.ensure(self._pool_class)

    def _base(self) -> Any:
        return super()

    def initialize(self) -> None:
        if self._lane is None:  # Numba calls this for every array and every launch
            self._bind()

    def _bind(self) -> Lane:
        self._lane = lane = session.ensure(self._pool_class)._lanes[self._device]
        return lane

    def memalloc(self, size: int) -> Any:
        pointer = self._pointer_class()
        pointer._block = (self._lane or self._bind()).take(size, self._library)
        return pointer

    def memhostalloc(
        self, size: int, mapped: bool = False, portable: bool = False, wc: bool = False
    ) -> Any:
        if mapped or wc or not 0 < size <= CACHE_BYTES // 2:
            return self._base().memhostalloc(size, mapped, portable, wc)
        block = pinned._lanes[self._device].take(size, self._library)
        context = weakref.proxy(self._context)
        return self._flavour.driver.PinnedMemory(context, block.ptr, size, finalizer=block.release)

    def get_memory_info(self) -> Any:
        lane = self._lane or self._bind()
        return self._flavour.driver.MemoryInfo(free=lane.available_bytes(), total=lane.card_bytes)

    def get_ipc_handle(self, memory_pointer: Any) -> Any:
        where = memory.locate(memory_pointer.device_pointer_value or 0)
        if where is not None and not where.exportable:
            name = (self._lane or self._bind()).pool._name
            raise StateError(
                f"this array's memory cannot be shared by an IPC handle (the {name} pool is "
                'installed). Stream-ordered and managed memory never can; install("cupy") and '
                'install("direct") give memory that can.'
            )
        return self._flavour.driver.GetIpcHandleMixin.get_ipc_handle(self, memory_pointer)

    def reset(self) -> None:
        """Live arrays stay valid: the CUDA context outlives Numba's reset of it."""
        heap.keep_counters(self._flavour)
        self._base().reset()

    @contextlib.contextmanager
    def defer_cleanup(self) -> Iterator[None]:
        with pause(), self._base().defer_cleanup():
            yield


@functools.cache
def _with_base(manager: type, numba: flavour.Flavour) -> Any:
    base = numba.driver.HostOnlyCUDAMemoryManager
    if issubclass(manager, base):
        return manager
    return type(base)(manager.__name__, (manager, base), {"__module__": manager.__module__})


def class_for(pool: Pool) -> type[NumbaManager]:
    classes = (c for c in NumbaManager.__subclasses__() if "_pool_class" in vars(c))
    return next((c for c in classes if isinstance(pool, c._pool_class)), NumbaManager)
