"""Reading a kernel's arguments into the values that numba-cuda would pass for them."""

from __future__ import annotations

import math
import sys
import types
from typing import Any

import numpy as np

from bridges._arrays import layout, tensors
from bridges._arrays.arguments import Work
from bridges._arrays.numba_arrays import Arrays, kernel_type
from bridges._arrays.pointers import Pointer, block_of

_MOST_LAYOUTS = 4096
_NO_ORDER = -1
_INTEGERS = frozenset([int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])])
_BOOLEANS = frozenset([bool, np.bool_])
_REALS = frozenset([float, np.float32, np.float64]) | _INTEGERS | _BOOLEANS
_COMPLEXES = frozenset([complex, np.complex64, np.complex128])
_HALF = np.float16
# For each of Numba's scalar types: its format for `struct`, and the classes that we pass as it.
_SCALARS = {
    **{np.dtype(code).name: (code, _INTEGERS) for code in "bBhHiIqQ"},
    "bool": ("?", _BOOLEANS),
    "float16": ("H", frozenset([_HALF])),
    "float32": ("f", _REALS),
    "float64": ("d", _REALS),
    "complex64": ("ff", _COMPLEXES),
    "complex128": ("dd", _COMPLEXES),
}


class Call(Work):
    """The arguments of one launch."""

    def start(self, device: int) -> None:
        Work.start(self, device)
        # Calls with equal keys get the same compiled kernel from Numba.
        self.key: list[object] = [device]
        self.values: list[Any] = []
        self.has_cupys = False


class Reader:
    def __init__(self, arrays: Arrays) -> None:
        numba = arrays.numba
        self._array_class, self._view_class = arrays.array_class, arrays.view_class
        self._typeof = numba.module("typing.typeof").typeof
        self._prepare = numba.module("dispatcher")._Kernel._prepare_args
        self._array_type = numba.module("types").Array
        self._cupy_class: Any = None
        self.cupy_stream: Any = None  # The function that gives CuPy's current stream.
        self._tensor_classes: tuple[type, ...] = ()
        self._shared_class: Any = None  # The class of the memory that CuPy has from us.
        # For each layout: its part of a key, the values before the address, and those after it.
        self._layouts: dict[tuple[Any, ...], tuple[Any, Any, Any]] = {}
        self._keys: dict[tuple[Any, ...], object] = {}

    def read(self, arguments: tuple[Any, ...], device: int) -> Call | None:
        """None if any argument is of a kind that only Numba understands."""
        call = Call.__new__(Call)
        call.start(device)
        for argument in arguments:
            if not self._add(call, argument):
                return None
        return call

    def formats(self, arguments: tuple[Any, ...], signature: Any, device: int) -> str | None:
        """One letter for `struct` for each value, or None if Numba would convert some argument."""
        formats = ""
        for argument, numba_type in zip(arguments, signature, strict=True):
            if isinstance(numba_type, self._array_type):
                call, letters = self.read((argument,), device), "qqqqQ" + "qq" * numba_type.ndim
                if call is None or len(call.values) != len(letters):
                    return None
            else:
                letters, classes = _SCALARS.get(numba_type.name, ("", ()))
                if type(argument) not in classes:
                    return None
                if type(argument) is int and argument >= 1 << 63:
                    return None  # Numba gives it another type than the smaller ones.
            formats += letters
        return formats

    def _add(self, call: Call, argument: Any) -> bool:
        kind = type(argument)
        if kind is self._array_class or kind is self._view_class:
            return self._add_numbas(call, argument)
        if kind is self._cupy_class:
            return self._add_cupys(call, argument)
        if kind in _REALS:
            call.values.append(argument)
        elif kind in self._tensor_classes:
            return self._add_tensor(call, argument)
        elif kind in _COMPLEXES:
            call.values += argument.real, argument.imag
        elif kind is _HALF:
            call.values.append(argument.view(np.uint16))
        else:
            return self._notice_library(kind) and self._add(call, argument)
        call.key.append(kind)
        return True

    def _add_numbas(self, call: Call, array: Any) -> bool:
        data = array.gpu_data
        if isinstance(data, Pointer):
            pointer = data
            ptr = pointer.ptr
            if pointer.within is None:
                call.others.append(array)
            else:
                call.blocks.append(pointer.within)
        else:
            ptr = data.device_ctypes_pointer.value
            call.others.append(array)
        call.key.append(kernel_type(array)._code)
        call.values += 0, 0, array.size, array.dtype.itemsize, ptr
        call.values += array.shape
        call.values += array.strides
        return True

    def _add_cupys(self, call: Call, array: Any) -> bool:
        data, dtype = array.data, array.dtype
        if data.device_id != call.device:
            return False
        key = array.shape, array.strides, dtype
        found = self._layouts.get(key)
        if found is None:
            if dtype.kind not in "biufc" or min(array.strides, default=0) < 0:
                return False
            found = self._learn(key, array, dtype, array.strides)
        memory = data.mem
        if type(memory) is self._shared_class:
            call.blocks.append(block_of(memory._owner))  # type: ignore[arg-type]
        else:
            call.others.append(array)
        call.has_cupys = True
        return self._add_layout(call, found, data.ptr)

    def _add_tensor(self, call: Call, tensor: Any) -> bool:
        if tensor.get_device() != call.device or tensor.is_conj() or tensor.is_neg():
            return False
        key = tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, type(tensor)
        found = self._layouts.get(key)
        if found is None:
            dtype = tensors.loaded().dtypes.get(tensor.dtype)
            if dtype is None:
                return False
            strides = tuple([step * dtype.itemsize for step in key[1]])
            found = self._learn(key, tensor, dtype, strides)
        ptr = tensor.data_ptr()
        if not ptr and tensor.numel():
            return False
        call.tensors.append(tensor)
        return self._add_layout(call, found, ptr)

    def _add_layout(self, call: Call, found: tuple[Any, Any, Any], ptr: int) -> bool:
        call.key.append(found[0])
        call.values += found[1]
        call.values.append(ptr)
        call.values += found[2]
        return True

    def _learn(self, key: tuple[Any, ...], array: Any, dtype: Any, strides: Any) -> Any:
        shape, itemsize = tuple(key[0]), dtype.itemsize
        has_plain_strides = all([step > 0 and not step % itemsize for step in strides])
        if min(shape, default=0) > 1 and has_plain_strides:
            orders = [strides == layout.checked(shape, dtype, None, o).strides for o in "CF"]
            kind: Any = len(shape), *orders
            values = [0, 0, math.prod(shape), itemsize, 0, *shape, *strides]
        else:
            # Libraries differ in how they export axes of length 0 or 1 and odd strides. So Numba
            # is asked what it makes of this layout.
            kind, values = self._typeof(array), []
            self._prepare(types.SimpleNamespace(extensions=()), kind, array, _NO_ORDER, [], values)
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts.clear()
        part_of_key = self._keys.setdefault((kind, *key[2:]), object())
        found = self._layouts[key] = part_of_key, tuple(values[:4]), tuple(values[5:])
        return found

    def _notice_library(self, kind: type) -> bool:
        """Whether `kind` is the array class of a library that was imported after us."""
        if kind is getattr(sys.modules.get("cupy"), "ndarray", None):
            from bridges._arrays.cupy_memory import SharedMemory

            self.cupy_stream = sys.modules["cupy"].cuda.get_current_stream
            self._shared_class, self._cupy_class = SharedMemory, kind
            return True
        if kind.__module__.startswith("torch") and kind in tensors.loaded().plain_classes:
            self._tensor_classes = tensors.loaded().plain_classes
            return True
        return False
