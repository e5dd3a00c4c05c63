"""Filling device memory with a pattern, and finding where that has changed.

The device must be `working()`. All of this runs on our own stream.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bridges._base.sizes import MIB
from bridges._cuda import memory
from bridges._cuda.context import Gpu

# Each pattern is a pair of bytes. This one is a NaN in floats of 2, 4 and 8 bytes, and far too
# large for an index. In 8 bytes it is a signalling NaN, so arithmetic changes its bits.
UNSET = 0x7FF5
# This one is no NaN, since adding to a NaN may leave it as it was.
GUARD = 0xA5A5
_BUFFER_BYTES = 4 * MIB

_reading = threading.RLock()  # This guards the buffers that we read into.


class Span(NamedTuple):
    """Memory that should have a pattern. Only a pattern of two like bytes may begin anywhere."""

    ptr: int
    nbytes: int
    pattern: int


def fill(gpu: Gpu, spans: Sequence[Span]) -> None:
    """They are filled in their order, and are ready on every stream when this returns."""
    stream = gpu.stream.handle
    for ptr, nbytes, pattern in spans:
        if pattern == GUARD:
            memory.fill(ptr, pattern & 0xFF, nbytes, stream)
        else:
            memory.fill_pairs(ptr, pattern, nbytes // 2, stream)
    gpu.synchronize(stream)


def changes(gpu: Gpu, spans: Sequence[Span]) -> dict[int, int]:
    """For the place in `spans` of each that has changed, the address of its first changed byte."""
    found: dict[int, int] = {}
    with _reading:
        for batch in _batches(spans):
            for (place, piece), actual in zip(batch, _read(gpu, batch), strict=True):
                if not _expected(piece.pattern).startswith(actual):
                    found.setdefault(place, piece.ptr + _first_change(actual, piece.pattern))
    return found


def _batches(spans: Sequence[Span]) -> Iterator[list[tuple[int, Span]]]:
    """Each batch fits in the buffer, and so costs one wait."""
    batch: list[tuple[int, Span]] = []
    room = _BUFFER_BYTES
    for place, (ptr, nbytes, pattern) in enumerate(spans):
        for start in range(0, nbytes, _BUFFER_BYTES):
            piece = Span(ptr + start, min(_BUFFER_BYTES, nbytes - start), pattern)
            if piece.nbytes > room:
                yield batch
                batch, room = [], _BUFFER_BYTES
            batch.append((place, piece))
            room -= piece.nbytes
    if batch:
        yield batch


def _read(gpu: Gpu, batch: list[tuple[int, Span]]) -> list[bytes]:
    address, copies = _buffer(gpu), []
    for _, piece in batch:
        memory.copy(address, piece.ptr, piece.nbytes, gpu.stream.handle)
        copies.append((address, piece.nbytes))
        address += piece.nbytes
    gpu.synchronize(gpu.stream.handle)
    return [ctypes.string_at(*copy) for copy in copies]


@functools.cache
def _buffer(gpu: Gpu) -> int:
    """A reset of the device frees it, and the device then has a new `Gpu`."""
    return memory.allocate_pinned(_BUFFER_BYTES)


@functools.cache
def _expected(pattern: int) -> bytes:
    return pattern.to_bytes(2, "little") * (_BUFFER_BYTES // 2)


def _first_change(actual: bytes, pattern: int) -> int:
    pairs = zip(actual, _expected(pattern), strict=False)
    return next(offset for offset, (byte, expected) in enumerate(pairs) if byte != expected)
