"""Views between libraries. These are hot paths, so the usual case of each is written out."""

from __future__ import annotations

import functools
import sys
from typing import Any

from bridges._clients.numba.pointers import Pointer
from bridges._cuda.streams import handle_of
from bridges._interop import foreign, layout, owners
from bridges._interop.loaded import loaded

_loaded = loaded  # Compiled code reaches this without looking a name up.


def to_numba(array: Any, *, stream: Any = None) -> Any:
    """A Numba view of a CuPy array, a tensor, a cuDF Series or any other GPU array.

    Nothing is copied and the host does not wait. `stream` is the one that will use the view, and is
    made to wait for the array. None is the legacy default stream, which also orders every stream
    from `cuda.stream()`; a non-blocking stream has to be named. The array is kept alive until the
    GPU is done with the view and with its slices.
    """
    return _to_numba(array, stream)


def _to_numba(array: Any, stream: Any) -> Any:
    arrays = _loaded.numba()
    if _loaded.cupy_array is None and sys.modules.get("cupy"):
        _loaded.load_cupy()
    if type(array) is not _loaded.cupy_array:
        consumer = handle_of(stream)
        it = foreign.describe(array, consumer)
        template = arrays.template(it.dtype, it.strides, "C", *it.shape)
        keeps, device = owners.keep(
            it.owner, it.ptr + template.start, template.nbytes, it.kept_bytes
        )
        if it.stream is not None or hasattr(array, "gpu_data"):
            foreign.order(it.stream or 0, consumer, device)
        return arrays.view(template, it.ptr, arrays.numba.stream(stream), device, keeps)
    data = array.data
    memory, device = data.mem, data.device_id
    key = array.shape, array.strides, array.dtype
    template = arrays.seen.get(key) or arrays.first_seen(*key)
    if type(memory) is _loaded.cupy_shared:
        keeps = memory._owner
    else:
        keeps = owners.keep_cupy(array, data.ptr + template.start, template.nbytes)
    producer = _loaded.cupy_stream().ptr
    if producer or stream is not None:
        foreign.order(producer, handle_of(stream), device, only_own_work=True)
        return arrays.view(template, data.ptr, arrays.numba.stream(stream), device, keeps)
    return arrays.view(template, data.ptr, 0, device, keeps)


def to_cupy(array: Any, *, stream: Any = None) -> Any:
    """A CuPy view of a Numba array, a tensor, a cuDF Series or any other GPU array.

    Nothing is copied and the host does not wait. `stream` is the one that wrote the array, and
    CuPy's current stream is made to wait for it. None is the legacy default stream, which also
    orders every stream from `cuda.stream()`; a non-blocking stream has to be named. The array is
    kept alive until the GPU is done with the view and with its slices.
    """
    return _to_cupy(array, stream)


def _to_cupy(array: Any, stream: Any) -> Any:
    if _loaded.cupy_array is None:
        _loaded.load_cupy()
    producer, consumer = 0 if stream is None else handle_of(stream), _loaded.cupy_stream().ptr
    data = getattr(array, "gpu_data", None)
    if isinstance(data, Pointer) and producer == consumer and not array.stream:
        pointer = data
        if pointer.block is not None:
            memory = _loaded.cupy_unowned(pointer.ptr, pointer.size, pointer, pointer.device_id)
            memory = _loaded.cupy_pointer(memory, 0)
            return _loaded.cupy_array(array.shape, array.dtype, memory, array.strides)
    it = foreign.describe(array, consumer)
    span = _span(it.dtype, it.strides, it.shape)
    start = it.ptr + span.start if span.nbytes else 0
    keeps, device = owners.keep(it.owner, start, span.nbytes, it.kept_bytes)
    if producer != consumer:
        foreign.order(producer, consumer, device)
    if it.stream is not None and it.stream != producer:
        foreign.order(it.stream, consumer, device)
    memory = _loaded.cupy_pointer(
        _loaded.cupy_unowned(start, span.nbytes, keeps, device), -span.start
    )
    return _loaded.cupy_array(span.shape, span.dtype, memory, span.strides)


@functools.lru_cache(4096)
def _span(dtype: Any, strides: Any, shape: Any) -> layout.Layout:
    return layout.checked(shape, dtype, strides, "C")
