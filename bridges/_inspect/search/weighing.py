"""Which objects own GPU memory, and which memory each keeps alive."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from bridges._arrays import tensors
from bridges._arrays.owners import Borrowed
from bridges._arrays.pointers import Pointer
from bridges._pool.block import Block, Owner


class Memory(NamedTuple):
    key: int  # This is the same for every view of it. It is the address, where that is known.
    nbytes: int
    library: str


Scale = Callable[[Any], Memory | None]


def _block(block: Block) -> Memory | None:
    is_on_card = block._region is not None and block._pool.on_card
    return Memory(block.ptr, block.nbytes, block.library) if is_on_card else None


def _behind(keeper: Any) -> Memory | None:
    """The memory of the array that a view was made from."""
    if isinstance(keeper, Owner) and keeper.block:
        keeper = keeper.block
    elif isinstance(keeper, Borrowed):
        keeper = keeper.viewed
    for candidate in keeper if type(keeper) is tuple else (keeper,):
        if scale := scale_for(type(candidate)):
            return scale(candidate)
    return None


def _numba_pointer(pointer: Any) -> Memory | None:
    base = pointer.owner
    # Reading the address of one of ours would count as handing it out.
    is_pointer = isinstance(base, Pointer) or hasattr(base, "device_pointer_value")
    if not is_pointer:
        if found := _behind(base):
            return found
        base = pointer
    if block := getattr(base, "block", None):
        return _block(block)
    keeper: Any = getattr(base, "keeps", None)
    if found := _behind(keeper):
        return found
    if isinstance(keeper, Borrowed):
        return Memory(keeper.ptr, keeper.size, "numba")
    if type(getattr(keeper, "end", None)) is int:
        return Memory(keeper.start, keeper.end - keeper.start, "numba")
    return Memory(base.device_ctypes_pointer.value, base.size, "numba")


def _cupy_pointer(pointer: Any) -> Memory | None:
    memory = pointer.mem
    return _behind(getattr(memory, "_owner", None)) or Memory(memory.ptr, memory.size, "cupy")


def _tensor(tensor: Any) -> Memory | None:
    return _storage(tensor.untyped_storage()) if tensor.is_cuda else None


def _storage(storage: Any) -> Memory | None:
    if not storage.is_cuda:
        return None
    found = _behind(getattr(storage, tensors.KEEPER, None))
    return found or Memory(storage.data_ptr(), storage.nbytes(), "torch")


def _jax_array(array: Any) -> Memory | None:
    if array.is_deleted() or all(device.platform != "gpu" for device in array.devices()):
        return None
    if len(array.devices()) > 1:
        return Memory(id(array), array.on_device_size_in_bytes(), "jax")
    return Memory(array.unsafe_buffer_pointer(), array.on_device_size_in_bytes(), "jax")


def _warp_array(array: Any) -> Memory | None:
    """A view refers to the array that it was made from, which may be another library's."""
    if not (array.ptr and array.device.is_cuda):
        return None
    return _behind(getattr(array, "_ref", None)) or Memory(array.ptr, array.capacity, "warp")


def _frame(frame: Any) -> Memory | None:
    """A view of a Series keeps its first buffer, which has the values."""
    return next(_buffers_of_frame(frame), None)


def _buffers_of_frame(frame: Any) -> Iterator[Memory]:
    """Only stored attributes are read. cuDF's properties may allocate, or undo a spill."""
    stored = vars(frame)
    columns = stored["_data"].columns if "_data" in stored else [stored.get("_column")]
    for column in (*columns, *(stored.get("_codes") or ())):
        if column is not None:
            yield from _buffers_of_column(column.plc_column)
            if (categories := getattr(column.dtype, "_categories", None)) is not None:
                yield from _buffers_of_column(categories.plc_column)
    for index in (stored.get("_index"), *(stored.get("_levels") or ())):
        if index is not None:
            yield from _buffers_of_frame(index)


def _buffers_of_column(column: Any) -> Iterator[Memory]:
    for buffer in (column.data(), column.null_mask()):
        if buffer is not None and not getattr(buffer.owner, "is_spilled", False):
            yield Memory(buffer.owner._ptr, buffer.owner.size, "cudf")
    for child in column.children():
        yield from _buffers_of_column(child)


# By package and class name, so that no library has to be imported to look for its arrays.
_SCALES: dict[tuple[str, str], Scale] = {
    ("bridges", "Block"): _block,
    ("cupy", "ndarray"): lambda array: _cupy_pointer(array.data),
    ("cupy", "MemoryPointer"): _cupy_pointer,
    ("rmm", "DeviceBuffer"): lambda buffer: Memory(buffer.ptr, buffer.size, "rmm"),
    ("torch", "Tensor"): _tensor,
    ("torch", "UntypedStorage"): _storage,
    ("jaxlib", "ArrayImpl"): _jax_array,
    ("warp", "array"): _warp_array,
    **{("cudf", name): _frame for name in ("DataFrame", "Series", "Index")},
    **{
        (package, name): scale
        for package in ("numba", "numba_cuda_mlir")
        for name, scale in (
            ("DeviceNDArrayBase", lambda array: _numba_pointer(array.gpu_data)),
            ("MemoryPointer", _numba_pointer),
            ("OwnedPointer", _numba_pointer),
        )
    },
}


def scale_for(kind: type) -> Scale | None:
    for base in type.__dict__["__mro__"].__get__(kind):
        package = str(getattr(base, "__module__", "")).partition(".")[0]
        if scale := _SCALES.get((package, base.__name__)):
            return scale
    return None


def weigh(thing: object) -> list[Memory]:
    """An array keeps one piece of memory, and one of cuDF's frames keeps several."""
    scale = scale_for(type(thing))
    try:
        pieces = list(_buffers_of_frame(thing)) if scale is _frame else [scale and scale(thing)]
    except Exception:  # It is half made, or sparse, or otherwise unable to say.
        return []
    return [memory for memory in pieces if memory and memory.nbytes]
