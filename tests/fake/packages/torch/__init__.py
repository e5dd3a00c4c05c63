"""As much of PyTorch as shares memory with bridges. The real one is tested on a GPU."""

import importlib
from types import SimpleNamespace

import torch._utils_internal

# isort: split
from tests.fake.allocators import Cache
from tests.fake.kernels import dlpack_of
from torch import _C, cuda

__version__ = "2.0.0"
version = SimpleNamespace(cuda="13.0")
strided = "strided"
_pinned = Cache(_C.driver.host.allocate, _C.driver.free)


class dtype:
    itemsize = 1


uint8 = dtype()


class UntypedStorage:
    device = "cuda:0"

    def __init__(self, nbytes, is_cuda=True, ptr=None):
        cuda.init()
        self.is_cuda, self._nbytes, self._is_own, self.streams = is_cuda, nbytes, not ptr, set()
        self._free = _C.delete_cached if _C.state.is_caching else _C.driver.free
        self._pinned = _pinned
        self.home = _C._cuda_getCurrentRawStream(0)
        if ptr:
            self._ptr = ptr
        elif is_cuda:
            self._ptr = _C._cuda_cudaCachingAllocator_raw_alloc(nbytes or 1, self.home)
        else:
            self._ptr = _pinned.take(nbytes)

    def data_ptr(self):
        return self._ptr

    def nbytes(self):
        return self._nbytes

    def resizable(self):
        return self._is_own

    def __del__(self):
        if not hasattr(self, "_ptr") or not self._is_own:
            return
        if self.is_cuda:
            self._free(self._ptr, self.streams - {self.home})
        else:
            self._pinned.give(self._ptr, self._nbytes)


class Tensor:
    """One axis of bytes."""

    dtype, layout, _base = uint8, strided, None
    is_nested = is_quantized = requires_grad = conjugated = False

    def __init__(self, nbytes, is_cuda=True):
        self.is_cuda = is_cuda
        self.set_(UntypedStorage(nbytes, is_cuda), 0, (nbytes,), (1,))

    def set_(self, storage, offset, shape, steps):
        self._storage, self._offset, self.shape, self.nbytes = storage, offset, shape, shape[0]
        data = self.data_ptr(), False
        interface = {"shape": shape, "typestr": "|u1", "data": data, "version": 3}
        self.__cuda_array_interface__ = interface
        return self

    def __dlpack__(self, *, stream=None, **options):
        if stream != -1 and self.is_cuda:
            _C.driver.link(_C._cuda_getCurrentRawStream(0), stream or 0)
        return dlpack_of(self, self.data_ptr(), options)

    def __dlpack_device__(self):
        return 2 if self.is_cuda else 3, 0

    def is_pinned(self):
        return not self.is_cuda

    def element_size(self):
        return 1

    def untyped_storage(self):
        return self._storage

    def data_ptr(self):
        return self._storage.data_ptr() + self._offset

    def stride(self):
        return (1,)

    def get_device(self):
        return 0 if self.is_cuda else -1

    def is_conj(self):
        return self.conjugated

    def is_neg(self):
        return False

    def record_stream(self, stream):
        self._storage.streams.add(stream.cuda_stream)


class _AcceleratorGraph:
    """This does what `CUDAGraph` does, and is no subclass of it."""

    _handle, __del__ = None, cuda.CUDAGraph.__del__
    capture_begin, capture_end = cuda.CUDAGraph.capture_begin, cuda.CUDAGraph.capture_end


nn = SimpleNamespace(Parameter=Tensor)
accelerator = SimpleNamespace(
    Graph=_AcceleratorGraph, empty_cache=lambda: _C._accelerator_emptyCache()
)


def device(kind, number):
    return f"{kind}:{number}"


def empty(nbytes, dtype, device="cpu", pin_memory=False):
    return torch.Tensor(nbytes, is_cuda=not pin_memory)


def __getattr__(name):
    if name == "_inductor":
        return importlib.import_module("torch._inductor")
    raise AttributeError(f"module 'torch' has no attribute {name!r}")
