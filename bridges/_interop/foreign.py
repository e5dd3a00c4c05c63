"""Reading another library's array, and ordering one stream after another."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from bridges._clients import libraries
from bridges._cuda import api, captures, memory
from bridges._cuda.context import gpus
from bridges._cuda.streams import LEGACY, handle_of
from bridges._interop import layout
from bridges._policy import bounds

_DLPACK_ON_GPU = (2, 13)  # device and managed memory


class Described(NamedTuple):
    ptr: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: np.dtype[Any]
    owner: object
    stream: int | None  # that has work pending on it; None if that is ordered already
    kept_bytes: int  # of the whole buffer that it is a part of, where that is known


def describe(array: Any, consumer: int) -> Described:
    if getattr(array, "__cuda_ndarray__", False):
        # Not through Numba's own interface, which drops fields and gets broadcast strides wrong.
        ptr, stream = array.device_ctypes_pointer.value or 0, handle_of(array.stream)
        base = array.gpu_data.owner  # a pointer, or the array that `as_cuda_array` was given
        kept = getattr(base, "nbytes", None) or getattr(base, "size", 0)
        return Described(ptr, array.shape, array.strides, array.dtype, array, stream or None, kept)
    on_gpu = hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _DLPACK_ON_GPU
    is_cupys = type(array).__module__ == "cupy"  # DLPack would refuse its datetimes and records
    if on_gpu and not is_cupys:
        return _by_dlpack(array, consumer)
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        raise TypeError(
            f"a {type(array).__name__} is not a GPU array of fixed-width values: it has neither "
            "__cuda_array_interface__ nor DLPack memory on a GPU. Copy host data over with "
            "numba.cuda.to_device() or cupy.asarray()."
        )
    if interface.get("mask") is not None:
        raise ValueError(
            f"this {type(array).__name__} has nulls, which an array cannot show. "
            "Call fillna() or dropna() first."
        )
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V":
        dtype = np.dtype(getattr(array, "dtype", None) or interface.get("descr") or dtype)
    # cuDF changes a Series in place by giving it other buffers, so its present one is kept too.
    buffer = getattr(getattr(array, "_column", None), "data", None)
    whole = array.data.mem if is_cupys else buffer
    strides = interface.get("strides")
    return Described(
        interface["data"][0] or 0,
        tuple(interface["shape"]),
        None if strides is None else tuple(strides),
        dtype,
        array if buffer is None else (array, buffer),
        interface.get("stream") or 0,
        getattr(whole, "size", 0),
    )


def _by_dlpack(array: Any, consumer: int) -> Described:
    libraries.require("cuda.core")
    from cuda.core.utils import StridedMemoryView

    unordered = not consumer and captures.in_progress()
    view = StridedMemoryView.from_dlpack(array, -1 if unordered else consumer or LEGACY)
    dtype = np.dtype(view.dtype)
    strides = view.strides and tuple(step * dtype.itemsize for step in view.strides)
    # A tensor can be given other storage in place, so its present one is kept too.
    storage = array.untyped_storage() if hasattr(array, "untyped_storage") else None
    owner, kept = (view, array, storage), 0 if storage is None else storage.nbytes()
    return Described(view.ptr or 0, tuple(view.shape), strides, dtype, owner, None, kept)


def order(first: int, then: int, device: int, *, only_own_work: bool = False) -> None:
    """Make stream `then` wait for what is on stream `first`, without blocking the host.

    With `only_own_work`, a default `first` does not stand for the blocking streams that it orders.
    """
    first, then = first or LEGACY, then or LEGACY
    if first == then:
        return
    gpu = gpus[device]
    with gpu.current():
        # An event on the default stream would make every blocking stream wait for every other.
        if only_own_work and first == LEGACY and gpu.is_blocking(then):
            return
        if captures.may_link(first, then):
            gpu.link(first, then)


def checked_memory(ptr: int, span: layout.Layout) -> int:
    """Check that an array at `ptr` lies in one allocation, and return its device."""
    device = api.current_device()
    if not span.nbytes:
        return device
    if not ptr:
        raise ValueError(f"a null pointer cannot hold an array of shape {span.shape}")
    with gpus[device].current():
        where = memory.locate(ptr + span.start)
    if where is None:
        raise ValueError(f"{ptr:#x} is not GPU memory: it is ordinary host memory, or was freed")
    bounds.check(ptr + span.start, span.nbytes, where, f"an array of shape {span.shape}")
    return where.device
