"""Checking a shape, strides and dtype, and finding the bytes that they reach."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from bridges._sizes import LARGEST, whole


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    start: int  # of the lowest byte, from the first element; below 0 with negative strides
    nbytes: int  # from the lowest byte to the highest


def as_tuple(value: Any) -> tuple[Any, ...]:
    if np.iterable(value) and not isinstance(value, str):
        return tuple(value)
    return (value,)


def checked(shape: Any, dtype: Any, strides: Any, order: Any) -> Layout:
    dtype = np.dtype(dtype)
    if dtype.hasobject or not dtype.itemsize:
        raise TypeError(f"a GPU array cannot have dtype {dtype!r}")
    shape = tuple(whole(length, "each length in a shape") for length in as_tuple(shape))
    if order not in ("C", "F", "c", "f"):
        raise ValueError(f'order must be "C" or "F", not {order!r}')
    if strides is None or not as_tuple(strides):
        after = order in "Cc"
        others = (shape[axis + 1 :] if after else shape[:axis] for axis in range(len(shape)))
        strides = [dtype.itemsize * math.prod(lengths) for lengths in others]
    try:
        strides = tuple(map(operator.index, as_tuple(strides)))
    except TypeError:
        raise TypeError(f"strides must be integers, not {strides!r}") from None
    if len(strides) != len(shape):
        raise ValueError(f"strides {strides} do not match shape {shape}")
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    nbytes = sum(map(abs, reaches)) + dtype.itemsize
    if 0 in shape:
        return Layout(shape, strides, dtype, 0, 0)
    if max(nbytes, math.prod(shape)) > LARGEST:
        raise ValueError(f"an array of shape {shape} and dtype {dtype} is too large to address")
    return Layout(shape, strides, dtype, sum(reach for reach in reaches if reach < 0), nbytes)
