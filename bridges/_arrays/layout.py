"""Checking a shape, strides and dtype, and finding the bytes that they reach."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from bridges._base.sizes import LARGEST, whole


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    start: int  # Where the lowest byte lies, from the first element. Negative strides lower it.
    nbytes: int  # The distance from the lowest byte to the highest.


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


@functools.lru_cache(4096)
def cached(shape: tuple[int, ...], dtype: np.dtype[Any], strides: Any) -> Layout:
    """For what an array says of itself. Strides of None mean C order."""
    return checked(shape, dtype, strides, "C")


def part(
    shape: tuple[int, ...], strides: tuple[int, ...], key: Any
) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """The offset in bytes, the shape and the strides of `array[key]`, for integers and slices."""
    keys = key if isinstance(key, tuple) else (key,)
    if len(keys) > len(shape):
        raise IndexError(f"{len(keys)} indices were given for an array of shape {shape}")
    offset, lengths, steps = 0, [], []
    for index, length, step in zip(keys, shape, strides, strict=False):
        if isinstance(index, slice):
            chosen = range(length)[index]
            offset += chosen.start * step if chosen else 0
            lengths.append(len(chosen))
            steps.append(step * chosen.step if len(chosen) > 1 else abs(step))
        elif isinstance(index, (bool, np.bool_)) or not hasattr(index, "__index__"):
            raise TypeError(f"a Numba array takes integers and slices as indices, not {index!r}")
        elif -length <= index < length:
            offset += operator.index(index) % length * step
        else:
            raise IndexError(f"index {index} is out of bounds for an axis of length {length}")
    return offset, (*lengths, *shape[len(keys) :]), (*steps, *strides[len(keys) :])
