"""New Numba arrays, and views between libraries. These are hot paths, written flat for speed."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import wrapt

from bridges import _foreign
from bridges._clients import libraries, session
from bridges._clients.numba import flavour
from bridges._clients.numba.arrays import Arrays
from bridges._core import layout
from bridges._core.driver import api
from bridges._core.driver.api import current_device
from bridges._core.loans import Loan
from bridges._core.streams import as_stream, handle_of
from bridges._sizes import address
from bridges.errors import StateError

_arrays: Arrays | None = None
# CuPy's parts, from when it is first met.
_cupy_array: Any = None
_cupy_stream: Any = None
_cupy_shared: Any = None


def _load_numba() -> Arrays:
    global _arrays
    if libraries.simulated():
        raise StateError("Numba's simulator is on (NUMBA_ENABLE_CUDASIM), and has no GPU memory")
    numba = flavour.preferred()
    session.watch()
    _arrays = arrays = Arrays(numba)
    if numba.name != flavour.NUMBA:  # once numba-cuda is here, only its arrays suit both
        wrapt.register_post_import_hook(lambda _: _load_numba(), "numba.cuda")
    return arrays


def _load_cupy() -> Any:
    global _cupy_array, _cupy_stream, _cupy_shared
    cupy = libraries.require("cupy")
    from bridges._clients.cupy import SharedMemory

    session.watch()
    _cupy_stream, _cupy_shared = cupy.cuda.get_current_stream, SharedMemory
    _cupy_array = cupy.ndarray
    return cupy


def device_array(
    shape: Any, dtype: Any = np.float64, strides: Any = None, order: str = "C", stream: Any = 0
) -> Any:
    """An uninitialized Numba array from the pool: `numba.cuda.device_array`, but faster."""
    pool, arrays = session.pool, _arrays
    if pool is None or arrays is None:
        if libraries.simulated():
            simulator = libraries.require("numba")
            return simulator.device_array(shape, dtype, strides=strides, order=order, stream=stream)
        arrays = arrays or _load_numba()
    try:
        if type(shape) is tuple:
            template = arrays.template(dtype, strides, order, *shape)
        else:
            template = arrays.template(dtype, strides, order, shape)
    except TypeError:
        template = None
    if template is None:  # arguments that the cache cannot take as they are, such as lists
        span = layout.checked(shape, dtype, strides, order)
        template = arrays.template(span.dtype, span.strides, "C", *span.shape)
    if template.start:
        raise ValueError(f"a new array cannot have negative strides: {template.strides}")
    numba = arrays.numba
    stream = numba.stream(stream) if stream else 0
    if pool is None:
        api.start()
        make = numba.module("api").device_array
        return make(template.shape, template.dtype, template.strides, order, stream)
    lane = pool._lanes[0 if api.device_count == 1 else current_device()]
    pointer = numba.PooledPointer()
    pointer._block = block = lane.take(template.nbytes, numba.name, stream and as_stream(stream))
    return arrays.build(template, block.ptr, stream, pointer)


def device_array_from_ptr(
    ptr: int,
    nelem: Any,
    dtype: Any = np.float64,
    finalizer: Callable[[], object] | None = None,
    *,
    owner: object = None,
    strides: Any = None,
    stream: Any = 0,
) -> Any:
    """A Numba array over GPU memory that is someone else's. `nelem` is a count or a shape.

    `owner` is kept alive, and `finalizer` is called once, when the array and all its views are
    gone; neither waits for the GPU. A bare `np.datetime64` means milliseconds.
    """
    arrays = _arrays or _load_numba()
    ptr = address(ptr, "ptr")
    if finalizer is not None and not callable(finalizer):
        raise TypeError(f"finalizer must be callable, not {finalizer!r}")
    if np.dtype(dtype) == np.dtype("M8"):
        dtype = "M8[ms]"
    span = layout.checked(nelem, dtype, strides, "C")
    stream = arrays.numba.stream(stream)
    device = _foreign.checked_memory(ptr, span)
    keeps, template = _Keeper(owner), arrays.template(span.dtype, span.strides, "C", *span.shape)
    array = arrays.build(template, ptr, stream, None, device, keeps)
    if finalizer is not None:
        weakref.finalize(keeps, finalizer)
    return array


class _Keeper:
    def __init__(self, owner: object) -> None:
        self.owner = owner


def to_numba(array: Any, *, stream: Any = None) -> Any:
    """A Numba view of a CuPy array, a tensor, a cuDF Series or any other GPU array.

    Nothing is copied and the host does not wait. `stream` is the one that will use the view, and is
    made to wait for the array. None is the legacy default stream, which also orders every stream
    from `cuda.stream()`; a non-blocking stream has to be named. The array is kept alive until the
    GPU is done with the view and with its slices.
    """
    arrays = _arrays or _load_numba()
    if type(array) is not _cupy_array:
        if _cupy_array is None and type(array) is getattr(sys.modules.get("cupy"), "ndarray", None):
            _load_cupy()
        else:
            return _other_to_numba(arrays, array, stream)
    data = array.data
    memory, device = data.mem, data.device_id
    key = array.shape, array.strides, array.dtype
    template = arrays.seen.get(key) or arrays.first_seen(*key)
    if type(memory) is _cupy_shared:
        keeps = array
    elif getattr(memory, "identity", "") == "Memory":  # plain device memory from a pool of CuPy's
        keeps = Loan(array, memory.size, device, False)
    else:
        keeps, _ = _foreign.lend(
            array, data.ptr, template.nbytes and max(memory.size, template.nbytes)
        )
    producer = _cupy_stream().ptr
    if producer or stream is not None:
        _foreign.order(producer, handle_of(stream), device, only_own_work=True)
        return arrays.build(template, data.ptr, arrays.numba.stream(stream), None, device, keeps)
    return arrays.build(template, data.ptr, 0, None, device, keeps)


def _other_to_numba(arrays: Arrays, array: Any, stream: Any) -> Any:
    consumer = handle_of(stream)
    it = _foreign.describe(array, consumer)
    template = arrays.template(it.dtype, it.strides, "C", *it.shape)
    keeps, device = _keep(it, template.nbytes)
    if it.stream is not None or hasattr(array, "gpu_data"):
        _foreign.order(it.stream or 0, consumer, device)
    return arrays.build(template, it.ptr, arrays.numba.stream(stream), None, device, keeps)


def _keep(it: _foreign.Described, nbytes: int) -> tuple[object, int]:
    pointer = getattr(getattr(it.owner, "gpu_data", None), "owner", None)
    if block := getattr(pointer, "_block", None):  # ours, so its free waits for a fence anyway
        return it.owner, block.device
    return _foreign.lend(it.owner, it.ptr, nbytes and max(nbytes, it.kept_bytes))


def to_cupy(array: Any, *, stream: Any = None) -> Any:
    """A CuPy view of a Numba array, a tensor, a cuDF Series or any other GPU array.

    Nothing is copied and the host does not wait. `stream` is the one that wrote the array, and
    CuPy's current stream is made to wait for it. None is the legacy default stream, which also
    orders every stream from `cuda.stream()`; a non-blocking stream has to be named. The array is
    kept alive until the GPU is done with the view and with its slices.
    """
    cupy = sys.modules["cupy"] if _cupy_array else _load_cupy()
    producer, consumer = handle_of(stream), _cupy_stream().ptr
    block = getattr(getattr(array, "gpu_data", None), "_block", None)
    if block is not None and producer == consumer and not array.stream:  # the usual case, in short
        memory = cupy.cuda.UnownedMemory(block.ptr, block.nbytes, array, block._lane.device)
        return _cupy_array(
            array.shape, array.dtype, cupy.cuda.MemoryPointer(memory, 0), array.strides
        )
    it = _foreign.describe(array, consumer)
    span = _span(it.dtype, it.strides, it.shape)
    keeps, device = _keep(it, span.nbytes)
    if producer != consumer:
        _foreign.order(producer, consumer, device)
    if it.stream is not None and it.stream != producer:
        _foreign.order(it.stream, consumer, device)
    start = it.ptr + span.start if span.nbytes else 0
    memory = cupy.cuda.UnownedMemory(start, span.nbytes, keeps, device)
    return _cupy_array(
        span.shape, span.dtype, cupy.cuda.MemoryPointer(memory, -span.start), span.strides
    )


@functools.lru_cache(4096)
def _span(dtype: Any, strides: Any, shape: Any) -> layout.Layout:
    return layout.checked(shape, dtype, strides, "C")
