"""Byte counts, addresses and times: as users give them, and as we print them."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import math
import numbers
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import bitmath

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
LARGEST = (1 << 63) - 1
_SECONDS_IN = {
    "ms": 0.001,
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hour", "hours"], 3600.0),
}


def whole(value: Any, name: str, largest: int = LARGEST) -> int:
    """`value` as an int from 0 to `largest`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or getattr(value, "shape", None):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if not 0 <= number <= largest:
        raise ValueError(f"{name} must be from 0 to {largest:,}, not {number:,}")
    return number


def address(value: Any, name: str) -> int:
    """An integer, or a pointer of ctypes, cuda-bindings, CuPy or Numba, as an int."""
    if isinstance(value, ctypes._Pointer):
        value = ctypes.cast(value, ctypes.c_void_p)
    if isinstance(value, ctypes.c_void_p | ctypes.c_size_t):
        return value.value or 0
    value = getattr(value, "device_pointer", value)
    if type(value).__name__ in ("CUdeviceptr", "MemoryPointer", "PinnedMemoryPointer"):
        return int(value)
    if getattr(value, "shape", None) or not hasattr(value, "__index__"):
        raise TypeError(
            f"{name} must be an address, not a {type(value).__name__}. An array's is .ctypes.data "
            "in NumPy, .data in CuPy and .gpu_data in Numba."
        )
    return whole(value, name)


@dataclass(frozen=True)
class Share:
    """A part of whichever card it is applied to."""

    fraction: float


Size = int | Share


def in_bytes(size: Size, card_bytes: int) -> int:
    return int(size.fraction * card_bytes) if isinstance(size, Share) else size


def parse_size(value: Any, name: str) -> Size:
    """Read bytes, "8GiB", "8 GB" or "80%"."""
    forms = f'give {name} as an integer of bytes, with a unit ("8GiB", "8 GB"), or as "80%"'
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(f"{name}={value!r} is not a size: {forms}")
    if isinstance(value, numbers.Integral) and not 0 < int(value) < KIB:
        return whole(value, name)
    text = str(value).strip().replace("IB", "iB")
    try:
        if text.endswith("%"):
            number = float(text[:-1])
        else:
            number = bitmath.parse_string(text, system=bitmath.SI, strict=False).bytes
    except ValueError:
        raise ValueError(f"{name}={value!r} is not a size: {forms}") from None
    if not (math.isfinite(number) and 0 <= number <= (100 if text.endswith("%") else LARGEST)):
        raise ValueError(f"{name}={value!r} is out of range: {forms}")
    if text.endswith("%"):
        return Share(number / 100)
    # 8e9 can only be bytes; 0.8 and 8 could be a share of the card, or gigabytes.
    if not text[-1].isalpha() and 0 < number < MIB:
        raise ValueError(f"{name}={value!r} is ambiguous without a unit: {forms}")
    return int(number)


def parse_seconds(value: Any, name: str) -> float:
    """Read a time of more than 0: seconds, a timedelta, "30s", "5 min" or "1 hour"."""
    forms = f'give {name} as seconds above 0, or with a unit ("30s", "5 min"), or None for never'
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise TypeError(f"{name}={value!r} is not a time: {forms}")
    match = re.fullmatch(r"([\d.]+(?:e[-+]?\d+)?)\s*([a-z]*)", str(value).strip().lower())
    with contextlib.suppress(KeyError, ValueError):
        if match and 0 < (seconds := float(match[1]) * _SECONDS_IN[match[2]]) < math.inf:
            return seconds
    raise ValueError(f"{name}={value!r} is not a time that can be used: {forms}")


def total(amounts: Iterable[int | None]) -> int | None:
    """The sum, which is not known if any part is not."""
    parts = tuple(amounts)
    return None if None in parts else sum(filter(None, parts))


def pretty(nbytes: int | None) -> str:
    if nbytes is None:
        return "unknown"
    if abs(nbytes) < KIB:
        return f"{nbytes} B"
    return str(bitmath.Byte(nbytes).best_prefix().format("{value:.1f} {unit}"))
