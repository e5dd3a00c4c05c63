"""Reading a kernel's arguments: what chooses its kernel, and the values that numba-cuda passes."""

from __future__ import annotations

import math
import struct
import sys
import types
from typing import Any

import numpy as np

from bridges._arrays import layout, tensors
from bridges._arrays.arguments import Work
from bridges._arrays.numba_arrays import Arrays, arrays_of, kernel_type
from bridges._arrays.numbas import NUMBA, named
from bridges._arrays.pointers import Pointer, block_of
from bridges._cuda.streams import handle_of

SLOT_BYTES = 8
_MOST_LAYOUTS = 4096
_NO_ORDER = -1
_LEAST_INT, _MOST_INT = -(1 << 63), (1 << 63) - 1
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


class Packed:
    """What all arrays of one layout pass to a kernel. Numba puts the address in the middle."""

    def __init__(self, key: object, values: list[int]) -> None:
        self.key, self.itemsize = key, values[3]
        self.before = struct.pack("4q", *values[:4])
        self.after = struct.pack(f"{len(values[5:])}q", *values[5:])


class Call(Work):
    """The arguments of one launch."""

    def start(self, device: int) -> None:
        Work.start(self, device)
        # Calls with equal keys get the same compiled kernel from Numba.
        self.key: list[object] = [device]
        self.values: list[Any] = []
        self.has_cupys = False
        self.producers: list[int] | None = None  # The streams of the other Numba's arrays.


class Reader:
    """`prepare` is numba-cuda's function for an argument's values. Its successor has none."""

    def __init__(self, arrays: Arrays, prepare: Any) -> None:
        numba = arrays.numba
        self._array_class, self._view_class = arrays.array_class, arrays.view_class
        self._other_classes: tuple[type, ...] = ()  # Those of numba-cuda, under its successor.
        self._typeof = numba.module("typing.typeof").typeof
        self._prepare = prepare
        self._array_type = numba.module("types").Array
        self._cupy_class: Any = None
        self.cupy_stream: Any = None  # The function that gives CuPy's current stream.
        self._tensor_classes: tuple[type, ...] = ()
        self._shared_class: Any = None  # The class of the memory that CuPy has from us.
        self._layouts: dict[tuple[Any, ...], Packed] = {}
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
        """For `struct`, with 8 bytes for each value. None if Numba would convert some argument."""
        formats = "="
        for argument, numba_type in zip(arguments, signature, strict=True):
            if isinstance(numba_type, self._array_type):
                call, after = self.read((argument,), device), 2 * SLOT_BYTES * numba_type.ndim
                if call is None or len(call.values) != 3 or len(call.values[2]) != after:
                    return None
                formats += f"{4 * SLOT_BYTES}sQ{after}s"
            else:
                letters, classes = _SCALARS.get(numba_type.name, ("", ()))
                if type(argument) not in classes:
                    return None
                for letter in letters:
                    formats += letter + "x" * (SLOT_BYTES - struct.calcsize("=" + letter))
        return formats

    def _add(self, call: Call, argument: Any) -> bool:
        kind = type(argument)
        if kind is self._array_class or kind is self._view_class:
            return self._add_numbas(call, argument)
        if kind is self._cupy_class:
            return self._add_cupys(call, argument)
        if kind in _REALS:
            if kind is int and not _LEAST_INT <= argument <= _MOST_INT:
                return False  # Numba gives it another type than the smaller ones.
            call.values.append(argument)
        elif kind in self._tensor_classes:
            return self._add_tensor(call, argument)
        elif kind in _COMPLEXES:
            call.values += argument.real, argument.imag
        elif kind is _HALF:
            call.values.append(argument.view(np.uint16))
        elif kind in self._other_classes:
            if argument.stream:
                call.producers = [*(call.producers or ()), handle_of(argument.stream)]
            return self._add_numbas(call, argument)
        else:
            return self._notice_library(kind) and self._add(call, argument)
        call.key.append(kind)
        return True

    def _add_numbas(self, call: Call, array: Any) -> bool:
        attributes = array.__dict__  # This is quicker to read than the attributes themselves.
        data = attributes["gpu_data"]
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
        if self._prepare is None:  # In the successor, finding a new array's type is slow.
            key = array.shape, array.strides, array.dtype, type(array)
            if array.dtype.kind not in "biufc" or getattr(array, "_is_read_only", False):
                return False
            found = self._layouts.get(key) or self._learn(key, array, array.dtype, array.strides)
            return self._add_layout(call, found, ptr or 0)
        code = kernel_type(array)._code
        key = attributes["shape"], attributes["strides"], attributes["size"], code
        found = self._layouts.get(key) or self._remember(
            key, code, _plain_values(array.size, array.dtype.itemsize, array.shape, array.strides)
        )
        return self._add_layout(call, found, ptr)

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

    def _add_layout(self, call: Call, found: Packed, ptr: int) -> bool:
        call.key.append(found.key)
        if self._prepare is None:  # The successor has another type for memory that is not aligned.
            return not ptr % found.itemsize
        call.values.append(found.before)
        call.values.append(ptr)
        call.values.append(found.after)
        return True

    def _learn(self, key: tuple[Any, ...], array: Any, dtype: Any, strides: Any) -> Packed:
        shape, itemsize = tuple(key[0]), dtype.itemsize
        has_plain_strides = all([step > 0 and not step % itemsize for step in strides])
        if min(shape, default=0) > 1 and has_plain_strides:
            orders = [strides == layout.checked(shape, dtype, None, o).strides for o in "CF"]
            kind: Any = len(shape), *orders
            values = _plain_values(math.prod(shape), itemsize, shape, strides)
        else:
            # Libraries differ in how they export axes of length 0 or 1 and odd strides. So Numba
            # is asked what it makes of this layout.
            kind, values = self._typeof(array), [0, 0, 0, itemsize]
            if self._prepare is not None:
                values, kernel = [], types.SimpleNamespace(extensions=())
                self._prepare(kernel, kind, array, _NO_ORDER, [], values)
        return self._remember(key, self._keys.setdefault((kind, *key[2:]), object()), values)

    def _remember(self, key: tuple[Any, ...], part_of_key: object, values: list[int]) -> Packed:
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts.clear()
        found = self._layouts[key] = Packed(part_of_key, values)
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
        if self._prepare is None and "numba.cuda" in sys.modules:
            arrays = arrays_of(named(NUMBA))
            self._other_classes = arrays.array_class, arrays.view_class
        return kind in self._other_classes


def _plain_values(size: int, itemsize: int, shape: Any, strides: Any) -> list[int]:
    """What numba-cuda passes for an array, with 0 in the place of its address."""
    return [0, 0, size, itemsize, 0, *shape, *strides]
