"""Reading PyTorch's tensors, and telling PyTorch which streams use them."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

import numpy as np

from bridges._arrays import routing
from bridges._arrays.layout import Layout
from bridges._cuda.context import Gpu
from bridges._cuda.streams import LEGACY
from bridges._pool.fences import Fence, KnownStream

_NAMES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64
    float16 float32 float64 complex64 complex128""".split()
# We set these attributes on a storage: what a view from `to_torch` keeps, and the stream that
# PyTorch was last told of.
KEEPER, _RECORDED = "_bridges_keeper", "_bridges_recorded"
Whole = tuple[int, int, int]  # A buffer that views are cut from: its id, its address and its size.
# The storage over each buffer that has one. The storage keeps the buffer, and so its id, alive.
_storages: weakref.WeakValueDictionary[Whole, Any] = weakref.WeakValueDictionary()


class Follower:
    """A stream of ours that follows one of the user's, for PyTorch to be told of.

    PyTorch uses a stream when the tensor is freed, and by then the user's may be destroyed.
    """

    def __init__(self, torch: Any, gpu: Gpu) -> None:
        self._gpu = gpu
        self.theirs = torch.cuda.ExternalStream(gpu.new_stream().handle, gpu.device)
        self.last: Fence | None = None

    def follow(self, fence: Fence) -> None:
        self.last = fence
        if fence.event is not None:
            self._gpu.make_wait(self.theirs.cuda_stream, fence.event)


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
        self._followers: dict[Gpu, list[Follower]] = {}

    def owns(self, storage: Any) -> bool:
        """Whether the memory is from PyTorch's caching allocator, and not another library's."""
        return bool(self._records and storage.resizable())

    def record(self, tensors: list[Any], work: Any, stream: KnownStream) -> list[Any]:
        """Have PyTorch wait for `work` on `stream` before it reuses the tensors' memory.

        This keeps nothing alive, so PyTorch sees each tensor die when it otherwise would. Returns
        those for which PyTorch cannot do it.
        """
        if stream.capture is not None:
            return tensors  # The kernel will run later, whenever its graph is launched.
        device, handle = work.device, 0 if stream.handle == LEGACY else stream.handle
        current = self.current_stream(device)
        theirs = self._own_stream(device, handle, current)
        # PyTorch remembers a stream for as long as the memory is allocated, and telling it again is
        # slow. We rely on that only for its current stream, which its own operations use untold.
        may_skip = theirs is not None and handle == current
        left = []
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if may_skip and getattr(storage, _RECORDED, None) is theirs:
                continue
            if self.owns(storage) and not routing.belongs_to_a_graph(storage.data_ptr(), False):
                if theirs is None:
                    work.follower = self._follower_of(stream)
                    theirs = work.follower.theirs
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

    def _follower_of(self, stream: KnownStream) -> Follower:
        """A follower that is busy follows only one stream, so a stuck one holds up no other."""
        gpu = stream.waits.gpu
        followers = self._followers.setdefault(gpu, [])
        for follower in followers:
            if follower.last is None or follower.last.stream is stream:
                return follower
        with gpu.working():
            idle = [each for each in followers if each.last and each.last.has_passed()]
            if not idle:
                followers.append(Follower(self.module, gpu))
        return idle[0] if idle else followers[-1]


@functools.cache
def loaded() -> Torch:
    """Call this only once PyTorch has been imported."""
    return Torch(sys.modules["torch"])


def is_tensor(thing: object) -> bool:
    """Whether it is a tensor on a GPU."""
    kind = getattr(sys.modules.get("torch"), "Tensor", None)
    return kind is not None and isinstance(thing, kind) and thing.is_cuda


def is_pinned(thing: object) -> bool:
    """Whether it is a pinned tensor, which a kernel can read but PyTorch does not guard."""
    kind = getattr(sys.modules.get("torch"), "Tensor", None)
    return kind is not None and isinstance(thing, kind) and not thing.is_cuda and thing.is_pinned()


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


def over(ptr: int, span: Layout, device: int, keeper: object, whole: Whole) -> Any:
    """A tensor over a part of `whole`, which `keeper` keeps alive."""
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
    if (ptr - whole[1]) % dtype.itemsize:
        whole = whole[0], ptr, span.nbytes
    storage = _storage_for(whole, device, keeper)
    offset = (ptr - storage.data_ptr()) // dtype.itemsize
    steps = [abs(step) // dtype.itemsize for _, step in axes]
    tensor = torch.empty(0, dtype=theirs, device=storage.device)
    return tensor.set_(storage, offset, span.shape, steps)


def _storage_for(whole: Whole, device: int, keeper: object) -> Any:
    """PyTorch sees an overlap only within one storage, so all views of a buffer share one.

    It keeps a storage's attributes for as long as any tensor has that storage, in C++ too. Its
    public way in, the array interface, leaks host memory in every call.
    """
    storage = _storages.get(whole)
    if storage is None:
        torch = sys.modules["torch"]
        construct = torch._C._construct_storage_from_data_pointer
        storage = construct(whole[1], torch.device("cuda", device), whole[2])
        setattr(storage, KEEPER, keeper)
        _storages[whole] = storage
    return storage
