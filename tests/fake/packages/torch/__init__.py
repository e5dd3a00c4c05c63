"""As much of PyTorch as shares memory with bridges. The real one is tested on a GPU."""

from types import SimpleNamespace

import torch._utils_internal

# isort: split
from torch import _C, cuda

version = SimpleNamespace(cuda="13.0")
uint8 = "uint8"


class Tensor:
    is_cuda = True

    def __init__(self, nbytes):
        cuda.init()
        self._free, self._nbytes = _C._cuda_cudaCachingAllocator_raw_delete, nbytes
        self._ptr = _C._cuda_cudaCachingAllocator_raw_alloc(nbytes, 0)
        data = self._ptr, False
        self.__cuda_array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": data}

    def data_ptr(self):
        return self._ptr

    def __del__(self):
        if hasattr(self, "_ptr"):
            self._free(self._ptr)


def empty(nbytes, dtype, device):
    return torch.Tensor(nbytes)
