"""What must be kept alive, so that an array's memory is not reused while the GPU may touch it."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from bridges._arrays import foreign, routing, tensors
from bridges._arrays.pointers import Pointer, pointer_to
from bridges._cuda import api, memory
from bridges._cuda.context import gpus
from bridges._pool import borrowed, bounds
from bridges._pool.block import Owner

_LONGEST_CHAIN = 32


class Borrowed(Pointer):
    """What a view keeps of memory that it reaches through another library's array, `viewed`.

    `base` is an address that all views of that memory share, and `whole` is their buffer.
    """

    __slots__ = ("base", "viewed", "whole")
    base: int
    whole: tensors.Whole
    viewed: Any


class GivenOwner:
    """All views of one array from `device_array_from_ptr` share this. It knows what they reach."""

    def __init__(self, owner: object, start: int, nbytes: int) -> None:
        self.owner = owner
        self.start, self.end = start, start + nbytes


def keep(array: Any, start: int, nbytes: int, capsule: object = None) -> Any:
    """What a view of `nbytes` from `start` must keep: the Owner of a block, or a Borrowed."""
    return keep_root(root_of(array, start, nbytes), start, nbytes, (array, capsule), False)


def keep_root(root: Any, start: int, nbytes: int, viewed: object, is_capturing: bool) -> Any:
    if isinstance(root, Borrowed) or (isinstance(root, Owner) and root.block):
        return root
    keeps, within, base, device, whole = None, None, 0, api.current_device(), (0, 0, 0)
    if nbytes:
        lender = _lender_of(root, start, nbytes)
        keeps, within, base, device = _borrow(root, lender, start, is_capturing)
        whole = id(_shared_by_views(root, lender)), lender.ptr, lender.nbytes
    keeper: Any = pointer_to(Borrowed, start, nbytes, device, keeps)
    keeper.within, keeper.base, keeper.viewed, keeper.whole = within, base, viewed, whole
    return keeper


def whole_of(keeper: Any) -> tensors.Whole:
    if isinstance(keeper, Borrowed):
        return keeper.whole
    return id(keeper), keeper.block.ptr, keeper.block.nbytes


def place_of(keeper: Any) -> tuple[int, int]:
    """The device of what `keep` returned, and an address that all views of that memory share."""
    if isinstance(keeper, Borrowed):
        return keeper.device_id, keeper.base
    return keeper.block.device, keeper.block.ptr


def root_of(array: Any, start: int, nbytes: int) -> Any:
    """Follow a view of a view back to the object whose life decides when the memory is freed.

    That may be the Owner of a block of ours, or memory that is borrowed already. Keeping it, and
    not the views between, means that no chain piles up.
    """
    root = thing = array
    for _ in range(_LONGEST_CHAIN):
        if isinstance(thing, Owner) and (block := thing.block):
            covers = block.ptr <= start and start + nbytes <= block.ptr + block.nbytes
            return thing if covers else root
        if isinstance(thing, Borrowed):
            return thing if 0 <= start - thing.ptr <= thing.size - nbytes else root
        # An array with a buffer under it is the best root, since we hear at once of its end.
        if _has_a_buffer(thing) or not (_is_numbas_pointer(thing) or _has_a_buffer(root)):
            root = thing
        thing = _kept_by(thing)
        if thing is None:
            break
    return root


def _has_a_buffer(thing: object) -> bool:
    return foreign.is_cupy_array(thing) or tensors.is_tensor(thing)


def _is_numbas_pointer(thing: object) -> bool:
    return hasattr(type(thing), "device_pointer_value") or type(thing).__name__ == "OwnedPointer"


def _kept_by(thing: Any) -> Any:
    """The one object through which a view or a pointer keeps its memory."""
    if isinstance(thing, Pointer):
        return thing.keeps
    if getattr(type(thing), "__cuda_ndarray__", False):
        return thing.gpu_data
    if foreign.is_cupy_array(thing):
        return getattr(thing.data.mem, "_owner", None)
    if _is_numbas_pointer(thing):  # One that "is managed" frees the memory itself.
        return None if thing.owner is thing or thing.is_managed else thing.owner
    if tensors.is_tensor(thing):
        return getattr(thing.untyped_storage(), tensors.KEEPER, None)
    return None


class _Lender(NamedTuple):
    """A `buffer` of `nbytes` at `ptr`, and the `array` through which the program holds it."""

    array: Any
    buffer: Any
    ptr: int
    nbytes: int
    device: int | None = None  # This is given only for plain device memory.


def _lender_of(root: Any, start: int, nbytes: int) -> _Lender:
    """The buffer covers at least those bytes."""
    it = _Lender(root, root, start, nbytes)
    if foreign.is_cupy_array(root):
        array, buffer = root if root.base is None else root.base, root.data.mem
        device = buffer.device_id if getattr(buffer, "identity", "") == "Memory" else None
        it = _Lender(array, buffer, buffer.ptr, buffer.size, device)
    elif tensors.is_tensor(root) or tensors.is_pinned(root):
        array, buffer = root if root._base is None else root._base, root.untyped_storage()
        device = root.get_device() if root.is_cuda and tensors.loaded().owns(buffer) else None
        it = _Lender(array, buffer, buffer.data_ptr(), buffer.nbytes(), device)
    elif foreign.is_jax_array(root):
        # A second array on the same memory keeps it, and unlike DLPack lets JAX still donate it.
        alias = sys.modules["jax"].make_array_from_single_device_arrays
        it = it._replace(buffer=alias(root.shape, root.sharding, [root]))
    elif (data := getattr(getattr(root, "_column", None), "data", None)) is not None:
        # cuDF changes a Series in place by giving it other buffers, so we keep its present one.
        it = _Lender(data.owner, data.owner.owner, data.owner.ptr, data.owner.size)
    elif isinstance(root, GivenOwner):
        it = _Lender(root, root, root.start, root.end - root.start)
    elif getattr(root, "__cuda_ndarray__", False):
        pointer = root.gpu_data
        owner = pointer.owner if _is_numbas_pointer(pointer.owner) else pointer
        it = _Lender(pointer, pointer, owner.device_pointer_value, owner.size)
    ptr = min(it.ptr, start)
    return it._replace(ptr=ptr, nbytes=max(it.ptr + it.nbytes, start + nbytes) - ptr)


def _shared_by_views(root: Any, it: _Lender) -> object:
    """Each view of JAX's or Numba's memory has a buffer of its own, which keeps this one object."""
    if foreign.is_jax_array(root):
        return root
    return it.buffer.owner if getattr(root, "__cuda_ndarray__", False) else it.buffer


def _borrow(root: Any, it: _Lender, start: int, is_capturing: bool) -> tuple[Any, Any, int, int]:
    """Returns what to keep, the block to note streams on, the base address and the device."""
    if tensors.is_tensor(root) and routing.belongs_to_a_graph(start, is_capturing):
        return it.buffer, None, it.ptr, root.get_device()
    base, device = it.ptr if _has_a_buffer(root) else 0, it.device
    if device is None:
        block = bounds.block_around(start)
        if block is not None:  # An RMM buffer is in one, for example.
            return it.buffer, block, base or block.ptr, block.device
        device = api.current_device()
        with gpus[device].current():
            where = memory.locate(start)
        # CUDA does not know a graph's own memory before the graph's first launch.
        base, device = (
            (base or start, device) if where is None else (base or where.start, where.device)
        )
    loan = borrowed.borrow(it.array, it.buffer, base, it.nbytes, device)
    return loan, loan.block, base, device
