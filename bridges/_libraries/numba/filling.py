"""Filling a numba-cuda array with a scalar, which Numba would first copy to the GPU as an array.

This module is not compiled, because Numba needs the kernel's bytecode.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np

_REALS = frozenset([bool, float, *(np.dtype(code).type for code in "?bBhHiIlLqQfd")])


def can_fill(dtype: np.dtype[Any], value: object) -> bool:
    """Whether a kernel gets the value with the type that NumPy gives it, and may store it."""
    is_real = type(value) in _REALS or (type(value) is int and -(1 << 63) <= value < 1 << 63)
    return is_real and dtype.kind in "biufc"


def fill(array: Any, value: object, stream: Any) -> None:
    _kernel().forall(array.size, stream=stream)(array, value)


@functools.cache
def _kernel() -> Any:
    cuda = importlib.import_module("numba.cuda")

    def fill_array(array: Any, value: Any) -> None:
        index = cuda.grid(1)
        if index < array.size:
            array[index] = value

    return cuda.jit(fill_array)
