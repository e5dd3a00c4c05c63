"""Keeping the arguments of a kernel from being reused while it runs.

Numba keeps no argument alive. The memory of our pool needs no help, since each of its blocks waits
for a fence. This is for all other memory.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from bridges._interop import foreign, layout, owners, tensors
from bridges._interop.packages import NumbaPackage
from bridges._interop.pointers import Pointer

_ON_THE_HOST = (int, float, complex, np.generic, np.ndarray)


class Arguments:
    """`stream` is always the handle of the stream on which the work has just been queued."""

    def __init__(self, numba: NumbaPackage) -> None:
        self.is_safe = True  # This follows `stream_safe`.
        self._hint_class = numba.module("args").ArgHint
        self._pointer_classes = numba.driver.MemoryPointer, numba.driver.OwnedPointer
        self._built_in_class = numba.driver.AutoFreePointer

    def each(self, arguments: Any) -> list[Any]:
        """Those that may be on the GPU, with tuples and hints such as `cuda.In` opened."""
        found = []
        for argument in arguments:
            if isinstance(argument, (tuple, list)):
                found += self.each(argument)
            elif isinstance(argument, self._hint_class):
                found += self.each([argument.value])
            elif not isinstance(argument, _ON_THE_HOST):
                found.append(argument)
        return found

    def keep(self, argument: Any, stream: int) -> None:
        if not self.is_safe:
            return
        if getattr(type(argument), "__cuda_ndarray__", False):
            self.keep_pointer(argument.gpu_data, stream)
        elif tensors.is_tensor(argument):
            self.keep_tensors([argument], argument.get_device(), stream)
        elif foreign.is_on_gpu(argument):
            self._keep_array(argument, stream)

    def keep_tensors(self, arguments: list[Any], device: int, stream: int) -> None:
        for tensor in tensors.loaded().record(arguments, device, stream):
            self._keep_array(tensor, stream)

    def _keep_array(self, array: Any, stream: int) -> None:
        it = foreign.describe(array, None)
        span = layout.cached(it.shape, it.dtype, it.strides)
        self.keep_range(array, it.ptr + span.start, span.nbytes, stream)

    def keep_pointer(self, pointer: Any, stream: int) -> None:
        """For the memory of a Numba array, which may be a view of any other library's."""
        if not self.is_safe:
            return
        base = pointer if isinstance(pointer, Pointer) else getattr(pointer, "owner", None)
        if isinstance(base, Pointer):
            # What a pointer of ours keeps is safe already, unless it leads to a bare tensor.
            if isinstance(base.keeps, self._pointer_classes):
                self.keep_pointer(base.keeps, stream)
            elif tensors.is_tensor(base.keeps):
                self.keep_range(base.keeps, base.ptr, base.size, stream)
        elif base is not None and not isinstance(base, self._built_in_class):
            # Numba's built-in manager needs no help either, since its frees wait for the device.
            self.keep_range(pointer, pointer.device_pointer_value or 0, pointer.size, stream)

    def keep_range(self, array: Any, start: int, nbytes: int, stream: int) -> None:
        if self.is_safe:
            root = owners.root_of(array, start, nbytes)
            is_tensor = tensors.is_tensor(root)
            if not is_tensor or tensors.loaded().record([root], root.get_device(), stream):
                owners.keep_root(root, start, nbytes, None)  # Its end begins the keeping.
