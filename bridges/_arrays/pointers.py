"""A MemoryPointer that is quick to make.

Numba's constructor builds a CUdeviceptr and a `weakref.finalize`, which together take several times
as long as an allocation. Ours stores a few fields, and works the rest out when asked. That
also lets us see who reads the address.
"""

from __future__ import annotations

import ctypes
from typing import Any

from bridges._pool.allocate import allocate
from bridges._pool.block import Block, Owner
from bridges._pool.state import PoolState
from bridges._pool.uses import note_address_read


class Pointer(Owner):
    """`size` bytes at `ptr`. They are its own `block`, or else `keeps` keeps them alive.

    `within` is the block, of a pool or of a loan, that they lie in, if we know of one. A slice has
    the pointer that it was cut from as its `parent`, whose `refct` counts such slices as in Numba.
    """

    __slots__ = ("_owner", "device_id", "keeps", "parent", "ptr", "refct", "size", "within")
    _owner: Any  # Only slices and `as_cuda_array` set this, as in Numba.
    ptr: int
    size: int
    device_id: int
    keeps: Any
    within: Block | None
    parent: Pointer | None
    refct: int

    def __del__(self) -> None:
        try:
            parent, block = self.parent, self.block
        except AttributeError:  # It was interrupted before it was whole.
            return
        if parent is not None:
            parent.refct -= 1
        if block is not None:
            block._drop()


def pointer_to(kind: Any, ptr: int, size: int, device: int, keeps: object) -> Pointer:
    pointer: Pointer = kind.__new__(kind)
    pointer.block = pointer.parent = pointer._owner = None
    pointer.ptr = ptr
    pointer.size = size
    pointer.device_id = device
    pointer.keeps = keeps
    pointer.within = block_of(keeps)
    pointer.refct = 1
    return pointer


def pointer_owning(kind: Any, block: Block, device: int) -> Pointer:
    pointer = pointer_to(kind, block.ptr, block.nbytes, device, None)
    pointer.block = pointer.within = block
    return pointer


def part_of(whole: Pointer, offset: int, size: int) -> Pointer:
    """As in Numba, a part has the owner of the whole as its own."""
    keeps, owner = whole.keeps if whole.block is None else whole, whole._owner
    part = pointer_to(type(whole), whole.ptr + offset, size, whole.device_id, keeps)
    part._owner = owner = whole if owner is None else owner
    if isinstance(owner, Pointer):
        part.parent = owner
        part.parent.refct += 1
    return part


def block_of(keeper: object) -> Block | None:
    if isinstance(keeper, Pointer):
        pointer = keeper
        return pointer.within
    if isinstance(keeper, Owner):
        owner = keeper
        return owner.block
    return None


def hand_out(pointer: Pointer) -> int:
    """Its address, for someone whose streams we cannot follow."""
    if pointer.within is not None:
        note_address_read(pointer.within)
    return pointer.ptr


def address_of(array: Any) -> int:
    """That of a Numba array, for our own use."""
    data = array.gpu_data
    return data.ptr if isinstance(data, Pointer) else array.device_ctypes_pointer.value or 0


class PointerMaker:
    """What `memalloc` needs for one Numba on one device, in one object for the sake of speed."""

    def __init__(self, kind: Any, library: str, pool: PoolState, device: int) -> None:
        self._kind = kind
        self._library = library
        self._pool = pool
        self._device = device

    def allocate(self, size: int) -> Pointer:
        block = allocate(self._pool.on(self._device), size, self._library, None)
        return pointer_owning(self._kind, block, self._device)


def pointer_class(driver: Any, gpus: Any) -> Any:
    """Each Numba has a MemoryPointer of its own, and so needs a subclass of its own."""

    class MemoryPointer(Pointer, driver.MemoryPointer):
        __init__ = object.__init__

        @property
        def context(self) -> Any:
            return gpus[self.device_id].get_primary_context()

        @property
        def device_pointer(self) -> Any:
            return driver.binding.CUdeviceptr(hand_out(self))

        handle = device_pointer

        @property
        def device_ctypes_pointer(self) -> ctypes.c_size_t:
            return ctypes.c_size_t(hand_out(self))

        @property
        def device_pointer_value(self) -> int | None:
            return hand_out(self) or None

        @property
        def _cuda_memsize_(self) -> int:
            return self.size

        def view(self, start: int, stop: int | None = None) -> Any:
            """Numba's own slices would keep a copy of the address, and let anyone read it."""
            size = (self.size if stop is None else stop) - start
            if size < 0 or (size and not self.ptr):
                return super().view(start, stop)  # This raises Numba's error.
            if not self.ptr:
                return self
            return part_of(self, int(start), size)

        def __reduce_ex__(self, protocol: Any) -> Any:
            raise TypeError(
                "a pointer to GPU memory cannot be pickled or copied. To copy an array, call "
                "copy_to_host(), or device_array_like() and then copy_to_device()."
            )

        def own(self) -> Any:
            return self.view(0)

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
