"""A MemoryPointer that is quick to make.

Numba's constructor builds a CUdeviceptr and a `weakref.finalize`, which together take several times
as long as an allocation. Ours stores five fields, and works the rest out when asked.
"""

from __future__ import annotations

import ctypes
from typing import Any

from bridges._engine.blocks import Block, Owner
from bridges._policy.allocator import Allocators


class Pointer(Owner):
    """`size` bytes at `ptr`. They are its own `block`, or else `keeps` keeps them alive."""

    __slots__ = ("device_id", "keeps", "ptr", "size")
    ptr: int
    size: int
    device_id: int
    keeps: Any


def pointer_to(kind: Any, ptr: int, size: int, device: int, keeps: object) -> Pointer:
    pointer: Pointer = kind.__new__(kind)
    pointer.block = None
    pointer.ptr = ptr
    pointer.size = size
    pointer.device_id = device
    pointer.keeps = keeps
    return pointer


def pointer_owning(kind: Any, block: Block) -> Pointer:
    pointer = pointer_to(kind, block.ptr, block.nbytes, block._engine.device, None)
    pointer.block = block
    return pointer


class PointerMaker:
    """What `memalloc` needs for one Numba on one device, in one object for the sake of speed."""

    def __init__(self, kind: Any, library: str, allocators: Allocators, device: int) -> None:
        self._kind = kind
        self._library = library
        self._allocators = allocators
        self._device = device

    def allocate(self, size: int) -> Pointer:
        block = self._allocators.on(self._device).take(size, self._library)
        return pointer_owning(self._kind, block)


def pointer_class(driver: Any, gpus: Any) -> Any:
    """Each Numba has a MemoryPointer of its own, and so needs a subclass of its own."""

    class MemoryPointer(Pointer, driver.MemoryPointer):
        refct = 1
        _owner = None  # Only `as_cuda_array` sets this, as it does in Numba.
        __init__ = object.__init__

        @property
        def context(self) -> Any:
            return gpus[self.device_id].get_primary_context()

        @property
        def device_pointer(self) -> Any:
            return driver.binding.CUdeviceptr(self.ptr)

        handle = device_pointer

        @property
        def device_ctypes_pointer(self) -> ctypes.c_size_t:
            return ctypes.c_size_t(self.ptr)

        @property
        def device_pointer_value(self) -> int | None:
            return self.ptr or None

        @property
        def _cuda_memsize_(self) -> int:
            return self.size

        def view(self, start: int, stop: int | None = None) -> Any:
            view = super().view(start, stop)
            if self._owner is None or view is self:
                return view  # It has this pointer for its owner, and so keeps it alive.
            ptr = view.device_pointer_value
            ours: Any = pointer_to(type(self), ptr, view.size, self.device_id, self.keeps)
            ours._owner = self._owner
            return ours

        def __reduce_ex__(self, protocol: Any) -> Any:
            raise TypeError(
                "a pointer to GPU memory cannot be pickled or copied. To copy an array, call "
                "copy_to_host(), or device_array_like() and then copy_to_device()."
            )

        def own(self) -> Any:
            return driver.OwnedPointer(self)  # Numba's own method would not keep us alive.

        @property
        def is_managed(self) -> bool:
            """This is Numba's word for a pointer that frees its memory."""
            return self.block is not None and self.size != 0

        def free(self) -> None:
            if self.block is not None and self.size != 0:
                if self.block._region is None:
                    raise RuntimeError("Freeing dead memory")
                self.block.release()

    return MemoryPointer
