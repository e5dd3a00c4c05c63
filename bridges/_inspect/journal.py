"""A process's live bytes over time, in a mapped file, which is whole however the process ends.

The file is a list of slots, one for each tenth of a second in which anything changed. A slot has
the number of that step, the most that was live in it, and what was live at its end.
"""

from __future__ import annotations

import fcntl
import itertools
import mmap
import struct
from collections.abc import Iterable
from pathlib import Path

STEPS_IN_A_SECOND = 10
_SLOT = struct.Struct("=qqq")
_FILE_BYTES = _SLOT.size << 21  # After 58 busy hours, the last slot takes all that follows.

Slot = tuple[int, int, int]


class Journal:
    """The process has a lock on the file for as long as it lives."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("w+b")
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        self._file.truncate(_FILE_BYTES)
        self._memory = mmap.mmap(self._file.fileno(), _FILE_BYTES)
        self._offset = -_SLOT.size
        self._step = self._high = self._last = 0

    def note(self, at: float, live: int) -> None:
        """`at` is a moment by `perf_counter`, which on Linux is one clock for all processes."""
        step = int(at * STEPS_IN_A_SECOND)
        if step > self._step and self._offset + 2 * _SLOT.size <= _FILE_BYTES:
            self._offset, self._step, self._high = self._offset + _SLOT.size, step, self._last
        self._high, self._last = max(self._high, live), live
        _SLOT.pack_into(self._memory, self._offset, self._step, self._high, live)


def is_locked(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return True
    return False


def read(path: Path) -> list[Slot]:
    with path.open("rb") as file:
        chunks = iter(lambda: file.read(_SLOT.size), b"")
        return list(itertools.takewhile(any, map(_SLOT.unpack, chunks)))


def peak_of_all(journals: Iterable[list[Slot]]) -> int:
    """The most that was live at once. Within one step, the highs are taken to have coincided."""
    changes: list[tuple[int, int]] = []
    for slots in journals:
        before = 0
        for step, high, last in slots:
            changes += [(2 * step, high - before), (2 * step + 1, last - high)]
            before = last
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)
