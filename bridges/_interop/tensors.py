"""Reading PyTorch's tensors, and telling PyTorch which streams use them."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from typing import Any

import numpy as np

from bridges._cuda import captures
from bridges._cuda.context import Gpu, gpus
from bridges._cuda.streams import LEGACY
from bridges._engine.blocks import Owner
from bridges._interop.layout import Layout

_NAMES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64
    float16 float32 float64 complex64 complex128""".split()
# We set these attributes on a storage: what a view from `to_torch` keeps, and the stream that
# PyTorch was last told of.
KEEPER, _RECORDED = "_bridges_keeper", "_bridges_recorded"
# The storage over each block that has one, by the id of the Owner that the storage keeps alive.
_storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Torch:
    """The parts of the imported PyTorch that we use."""

    def __init__(self, torch: Any) -> None:
        self.module = torch
        self.plain_classes = torch.Tensor, torch.nn.Parameter
        self.dtypes = {getattr(torch, n): np.dtype(n) for n in _NAMES if hasattr(torch, n)}
        self.current_stream = torch._C._cuda_getCurrentRawStream
        # The other backends ignore `record_stream`, or warn when it is not needed.
        self._records = torch.cuda.get_allocator_backend() == "native"
        self._own_streams: dict[tuple[int, int], Any] = {}
        self._followers: dict[Gpu, Any] = {}

    def owns(self, storage: Any) -> bool:
        """Whether the memory is from PyTorch's caching allocator, and not another library's."""
        return bool(self._records and storage.resizable())

    def record(self, tensors: list[Any], device: int, stream: int) -> list[Any]:
        """Have PyTorch wait for what is now on `stream` before it reuses the tensors' memory.

        This keeps nothing alive, so PyTorch sees each tensor die when it otherwise would. Returns
        those for which PyTorch cannot do it.
        """
        if captures.timeline.period.captures and captures.in_progress():
            return tensors  # The kernel will run later, whenever its graph is launched.
        stream = 0 if stream == LEGACY else stream
        current = self.current_stream(device)
        theirs = self._own_stream(device, stream, current)
        # PyTorch remembers a stream for as long as the memory is allocated, and telling it again is
        # slow. We rely on that only for its current stream, which its own operations use untold.
        may_skip = theirs is not None and stream == current
        left = []
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if may_skip and getattr(storage, _RECORDED, None) is theirs:
                continue
            if self.owns(storage):
                if theirs is None:
                    theirs = self._follower_of(device, stream)
                tensor.record_stream(theirs)
                setattr(storage, _RECORDED, theirs)
            else:
                left.append(tensor)
        return left

    def _own_stream(self, device: int, handle: int, current: int) -> Any:
        """PyTorch's object for a stream that it made itself, if we know it. It destroys none."""
        stream = self._own_streams.get((device, handle))
        if stream is None and handle in (0, current):
            cuda = self.module.cuda
            stream = cuda.current_stream(device) if handle else cuda.default_stream(device)
            if handle and stream.stream_id == handle:  # This marks a stream from outside.
                return None
            self._own_streams[device, handle] = stream
        return stream

    def _follower_of(self, device: int, stream: int) -> Any:
        """A stream of ours that has just been made to wait for `stream`.

        PyTorch uses a stream when the tensor is freed, and by then the user's may be destroyed.
        """
        gpu = gpus[device]
        with gpu.current():
            if gpu not in self._followers:
                new = self.module.cuda.ExternalStream(gpu.new_stream().handle, device)
                self._followers.setdefault(gpu, new)
            gpu.link(stream, self._followers[gpu].cuda_stream)
        return self._followers[gpu]


@functools.cache
def loaded() -> Torch:
    """Call this only once PyTorch has been imported."""
    return Torch(sys.modules["torch"])


def is_tensor(thing: object) -> bool:
    """Whether it is a tensor on a GPU."""
    kind = getattr(sys.modules.get("torch"), "Tensor", None)
    return kind is not None and isinstance(thing, kind) and thing.is_cuda


def check(tensor: Any) -> None:
    """Refuse a tensor whose values are not the ones in its memory."""
    for is_set, what in ((tensor.is_conj(), "conj"), (tensor.is_neg(), "neg")):
        if is_set:
            raise ValueError(
                f"this tensor's memory holds other values than it shows, because PyTorch has only "
                f"noted a {what}() for later. Call resolve_{what}() on it first."
            )
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested:
        raise TypeError("a sparse or nested tensor is not an array. Make a dense tensor of it.")
    if tensor.is_quantized:
        raise TypeError("a quantized tensor is not an array. Call dequantize() on it first.")
    if not tensor.data_ptr() and tensor.numel():
        raise TypeError(f"this {type(tensor).__name__} has no memory of its own to share")


def over(ptr: int, span: Layout, device: int, keeper: object) -> Any:
    """A tensor over memory that `keeper` keeps alive."""
    torch, dtype = sys.modules["torch"], span.dtype
    theirs = getattr(torch, dtype.name, None)
    if not isinstance(theirs, torch.dtype):
        raise TypeError(f"PyTorch has no dtype for {dtype}")
    if not span.nbytes:
        return torch.empty(span.shape, dtype=theirs, device=f"cuda:{device}")
    axes = list(zip(span.shape, span.strides, strict=True))
    if span.start:
        raise ValueError("a tensor cannot have negative strides. Convert a copy of the array.")
    if ptr % dtype.itemsize or any(step % dtype.itemsize for length, step in axes if length > 1):
        raise ValueError("a tensor's elements must be aligned to their size. Convert a copy.")
    storage = _storage_for(ptr, span.nbytes, device, keeper)
    offset = (ptr - storage.data_ptr()) // dtype.itemsize
    steps = [abs(step) // dtype.itemsize for _, step in axes]
    tensor = torch.empty(0, dtype=theirs, device=storage.device)
    return tensor.set_(storage, offset, span.shape, steps)


def _storage_for(ptr: int, nbytes: int, device: int, keeper: object) -> Any:
    """PyTorch sees an overlap only within one storage, so all views of a block share one."""
    block = keeper.block if isinstance(keeper, Owner) else None
    storage = _storages.get(id(keeper))
    if storage is None:
        ptr, nbytes = (ptr, nbytes) if block is None else (block.ptr, block.nbytes)
        # PyTorch reads only some dtypes from the interface, so it is given bytes.
        interface = {"shape": (nbytes,), "typestr": "|u1", "data": (ptr, False), "version": 2}
        exporter = types.SimpleNamespace(__cuda_array_interface__=interface, keeper=keeper)
        whole = sys.modules["torch"].as_tensor(exporter, device=f"cuda:{device}")
        storage = whole.untyped_storage()
        setattr(storage, KEEPER, keeper)
        if block is not None:
            _storages[id(keeper)] = storage
    return storage
