"""As much of PyTorch as shares memory with bridges. The real one is tested on a GPU."""

import importlib
from types import SimpleNamespace

import torch._utils_internal

# isort: split
from torch import _C, cuda

__version__ = "2.0.0"
version = SimpleNamespace(cuda="13.0")
uint8, strided = "uint8", "strided"


class UntypedStorage:
    is_cuda = True

    def __init__(self, nbytes):
        cuda.init()
        self._free, self._nbytes = _C._cuda_cudaCachingAllocator_raw_delete, nbytes
        self._ptr = _C._cuda_cudaCachingAllocator_raw_alloc(nbytes, 0)
        self.streams = set()

    def data_ptr(self):
        return self._ptr

    def nbytes(self):
        return self._nbytes

    def resizable(self):
        return True

    def __del__(self):
        if hasattr(self, "_ptr"):
            self._free(self._ptr)


class Tensor:
    """One axis of bytes."""

    is_cuda, dtype, layout, _base = True, uint8, strided, None
    is_nested = is_quantized = requires_grad = conjugated = False

    def __init__(self, nbytes):
        self._storage, self.shape = UntypedStorage(nbytes), (nbytes,)
        data = self.data_ptr(), False
        interface = {"shape": self.shape, "typestr": "|u1", "data": data, "version": 3}
        self.__cuda_array_interface__ = interface

    def untyped_storage(self):
        return self._storage

    def data_ptr(self):
        return self._storage.data_ptr()

    def stride(self):
        return (1,)

    def get_device(self):
        return 0

    def is_conj(self):
        return self.conjugated

    def is_neg(self):
        return False

    def record_stream(self, stream):
        self._storage.streams.add(stream.cuda_stream)


nn = SimpleNamespace(Parameter=Tensor)


def empty(nbytes, dtype, device):
    return torch.Tensor(nbytes)


def __getattr__(name):
    if name == "_inductor":
        return importlib.import_module("torch._inductor")
    raise AttributeError(f"module 'torch' has no attribute {name!r}")
