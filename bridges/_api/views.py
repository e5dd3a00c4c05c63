"""Views between libraries. These are hot paths, so the usual case of each is written out."""

from __future__ import annotations

import sys
from typing import Any

from bridges._api.loaded import loaded
from bridges._arrays import foreign, layout, owners, tensors
from bridges._arrays.foreign import Described
from bridges._arrays.importing import view_for
from bridges._arrays.ordering import order
from bridges._arrays.pointers import Pointer, block_of, hand_out
from bridges._base import packages
from bridges._cuda.streams import handle_of
from bridges._libraries import session
from bridges._pool.block import Block
from bridges._pool.source import ANYWHERE
from bridges._pool.streams import streams_of
from bridges._pool.uses import before_use, expose, fix_last_owner, note_address_read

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
        return view_for(arrays, array, handle_of(stream), arrays.numba.stream(stream))
    data = array.data
    memory, device = data.mem, data.device_id
    template = arrays.template_of(array.shape, array.strides, array.dtype)
    if type(memory) is _loaded.cupy_shared:
        keeps = memory._owner
        fix_last_owner(block_of(keeps))
    else:
        keeps = owners.keep(array, data.ptr + template.start, template.nbytes)
    producer = _loaded.cupy_stream(device).ptr
    if producer or stream is not None:
        order(producer, handle_of(stream), device, only_own_work=True)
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
        if pointer.block is not None and array.dtype.isnative:
            ptr = hand_out(pointer)
            memory = _loaded.cupy_unowned(ptr, pointer.size, pointer, pointer.device_id)
            memory = _loaded.cupy_pointer(memory, 0)
            return _loaded.cupy_array(array.shape, array.dtype, memory, array.strides)
    it, span = _describe_for("CuPy", array, consumer)
    keeps = owners.keep(array, it.ptr + span.start, span.nbytes, it.capsule)
    device, base = owners.place_of(keeps)
    _order(array, it, producer, consumer, device)
    if (block := _follow_last_owner(keeps, consumer, device)) is not None:
        note_address_read(block)
    # CuPy looks for overlap only between arrays whose memory objects begin at the same address.
    base, offset = (base, it.ptr - base) if span.nbytes else (0, 0)
    memory = _loaded.cupy_unowned(base, offset + span.start + span.nbytes, keeps, device)
    memory = _loaded.cupy_pointer(memory, offset)
    return _loaded.cupy_array(span.shape, it.dtype, memory, span.strides)


def to_torch(array: Any, *, stream: Any = None) -> Any:
    """A tensor that is a view of a Numba or CuPy array, a cuDF Series or any other GPU array.

    Nothing is copied and the host does not wait. `stream` is the one that wrote the array, and
    PyTorch's current stream is made to wait for it. None is the legacy default stream, which also
    orders every stream from `cuda.stream()`; a non-blocking stream has to be named. The array is
    kept alive until the GPU is done with the tensor and with its views.
    """
    torch = packages.require("torch")
    session.watch()
    producer, consumer = handle_of(stream), torch.cuda.current_stream().cuda_stream
    if tensors.is_tensor(array):
        device = array.get_device()
        order(producer, tensors.loaded().current_stream(device), device)
        return array
    it, span = _describe_for("PyTorch", array, consumer)
    keeps = owners.keep(array, it.ptr + span.start, span.nbytes, it.capsule)
    device = owners.place_of(keeps)[0]
    tensor = tensors.over(it.ptr, span, device, keeps, owners.whole_of(keeps))
    consumer = tensors.loaded().current_stream(device)
    _order(array, it, producer, consumer, device)
    if (block := _follow_last_owner(keeps, consumer, device)) is not None:
        expose(block, ANYWHERE)  # PyTorch changes its streams in C++, where we cannot watch.
    return tensor


def _describe_for(library: str, array: Any, consumer: int) -> tuple[Described, layout.Layout]:
    it = foreign.describe(array, consumer)
    if not it.dtype.isnative:
        raise TypeError(
            f"{library} would misread dtype {it.dtype.str}, whose bytes are in the other order. "
            "Swap them on the host, before the array is copied to the GPU."
        )
    return it, layout.cached(it.shape, it.dtype, it.strides)


def _order(array: Any, it: Described, producer: int, consumer: int, device: int) -> None:
    """Have `consumer` wait for the stream that the user named, and for the array's own."""
    if producer != consumer:
        order(producer, consumer, device)
    has_no_stream = not it.stream and hasattr(array, "gpu_data")
    if it.stream not in (None, producer) and not has_no_stream:
        order(it.stream or 0, consumer, device)


def _follow_last_owner(keeper: object, consumer: int, device: int) -> Block | None:
    """Have `consumer` wait for the last owner of the block under a view, and return that block."""
    block = block_of(keeper)
    if block is not None and block._region is not None and block._region.last_owner is not None:
        streams = streams_of[device]
        before_use([block], streams, streams.find(consumer))
    return block
