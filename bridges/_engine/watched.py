"""Borrowed memory that the program still holds.

Such memory cannot be reused, so it needs no fence yet. Each entry keeps the memory's owner alive,
and is dropped when the program lets go. Dropping it is what begins the wait for a fence.

We learn of that moment in one of two ways. Most arrays have a buffer under them, so we keep the
buffer and have a weak reference to the array. Of any other object we can only keep the object
itself, and count from time to time who else refers to it.

No lock is needed. Each step is one operation on a dict, and dropping an entry early is always safe.
"""

from __future__ import annotations

import collections
import functools
import sys
import types
import weakref
from typing import Any

# This many entries are counted for each one that is added, so that the dropped ones never pile up.
_COUNTED_AT_ONCE = 8


class Watched:
    def __init__(self) -> None:
        self._weakly: dict[Any, Any] = {}
        self._counted: collections.OrderedDict[Any, Any] = collections.OrderedDict()

    def is_empty(self) -> bool:
        return not (self._weakly or self._counted)

    def has(self, key: object) -> bool:
        return key in self._weakly or key in self._counted

    def add(self, key: object, array: object, entry: Any) -> None:
        """Keep `entry` for as long as the program holds `array`."""
        if array is entry.buffer:
            self.count_some()
            self._counted[key] = entry
        else:
            self._weakly[key] = weakref.ref(array, functools.partial(self._weakly.pop, key)), entry

    def count(self, key: object) -> None:
        entry = self._counted.pop(key, None)
        if entry is not None and _references(entry) > _ONLY_OURS:
            self._counted[key] = entry

    def count_some(self) -> None:
        """Count those that were counted longest ago."""
        for _ in range(min(_COUNTED_AT_ONCE, len(self._counted))):
            try:
                key, entry = self._counted.popitem(last=False)
            except KeyError:  # Another thread has taken the last one.
                return
            if _references(entry) > _ONLY_OURS:
                self._counted[key] = entry

    def drop_all(self) -> None:
        for entries in (self._weakly, self._counted):
            for key in list(entries):
                entries.pop(key, None)


def _references(entry: Any) -> int:
    return sys.getrefcount(entry.buffer)


_ONLY_OURS = _references(types.SimpleNamespace(buffer=object()))
