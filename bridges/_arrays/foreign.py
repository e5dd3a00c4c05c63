"""Reading another library's array, and ordering one stream after another."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import numpy as np

from bridges._arrays import layout, tensors
from bridges._arrays.pointers import address_of
from bridges._base import packages
from bridges._cuda import api, graphs, memory
from bridges._cuda.context import gpus
from bridges._cuda.streams import LEGACY, handle_of
from bridges._pool import bounds

_DLPACK_ON_GPU = (2, 13)  # These are device memory and managed memory.
_NO_ORDER = -1


class Described(NamedTuple):
    ptr: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: np.dtype[Any]
    stream: int | None  # The one with work pending on it, or None if that is ordered already.
    read_only: bool = False
    capsule: object = None  # The DLPack export that it was read from, which a view must keep.


def describe(array: Any, consumer: int | None) -> Described:
    """`consumer` is the stream that will use the array, or None if no order is wanted."""
    if getattr(array, "__cuda_ndarray__", False):
        # Numba's own interface would drop fields, and get the strides of a broadcast wrong.
        ptr, stream = address_of(array), handle_of(array.stream)
        read_only = getattr(array, "_is_read_only", False)
        return Described(ptr, array.shape, array.strides, array.dtype, stream, read_only)
    if is_cupy_array(array):  # Its DLPack would refuse datetimes and records.
        stream = sys.modules["cupy"].cuda.get_current_stream(array.data.device_id).ptr
        return Described(array.data.ptr, array.shape, array.strides, array.dtype, stream)
    if tensors.is_tensor(array):
        tensors.check(array)
        torch = tensors.loaded()
        if (dtype := torch.dtypes.get(array.dtype)) is not None:
            strides = tuple([step * dtype.itemsize for step in array.stride()])
            stream = torch.current_stream(array.get_device())
            return Described(array.data_ptr(), tuple(array.shape), strides, dtype, stream)
    if _is_best_read_by_dlpack(array, consumer):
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
    (ptr, read_only), given = interface["data"], interface.get("strides")
    shape, steps = tuple(interface["shape"]), None if given is None else tuple(given)
    return Described(ptr or 0, shape, steps, dtype, interface.get("stream") or 0, bool(read_only))


def is_on_gpu(thing: Any) -> bool:
    """Whether `describe` has a way to read it."""
    if is_cupy_array(thing) or _has_dlpack_on_gpu(thing):
        return True
    return hasattr(thing, "__cuda_array_interface__")


def is_cupy_array(thing: object) -> bool:
    kind = getattr(sys.modules.get("cupy"), "ndarray", None)
    return kind is not None and isinstance(thing, kind)


def is_jax_array(thing: object) -> bool:
    return type(thing).__module__.startswith("jaxlib") and hasattr(thing, "sharding")


def _is_best_read_by_dlpack(array: Any, consumer: int | None) -> bool:
    # JAX's DLPack always orders a stream, which would break a capture.
    if is_jax_array(array):
        if consumer is None:
            return False
        api.start()
        if graphs.is_capturing(consumer or LEGACY):
            array.block_until_ready()
            return False
    return _has_dlpack_on_gpu(array)


def _has_dlpack_on_gpu(thing: Any) -> bool:
    return hasattr(thing, "__dlpack_device__") and thing.__dlpack_device__()[0] in _DLPACK_ON_GPU


def _by_dlpack(array: Any, consumer: int | None) -> Described:
    packages.require("cuda.core")
    from cuda.core.utils import StridedMemoryView

    # While a blocking stream captures, the default stream cannot be made to wait, nor do any work.
    can_wait = consumer is not None and (consumer > LEGACY or not graphs.is_capturing(LEGACY))
    stream = (consumer or LEGACY) if can_wait else _NO_ORDER
    view = StridedMemoryView.from_dlpack(array, stream)
    dtype = np.dtype(view.dtype)
    strides = view.strides and tuple(step * dtype.itemsize for step in view.strides)
    read_only = bool(view.readonly) or is_jax_array(array)
    return Described(view.ptr or 0, tuple(view.shape), strides, dtype, None, read_only, view)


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
