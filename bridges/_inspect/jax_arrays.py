"""The arrays that JAX has made since some moment and that are still live, by line."""

from __future__ import annotations

import weakref
from typing import Any

from bridges._base import sites
from bridges._pool.library import registry
from bridges._reports.snapshot import BlockRecord, Group, grouped


class NewJaxArrays:
    def __init__(self) -> None:
        self._earlier = weakref.WeakValueDictionary({id(array): array for array in _live()})

    def survivors(self) -> list[Group]:
        """A new array that shares an earlier one's memory does not count."""
        new = [array for array in _live() if id(array) not in self._earlier]
        if not new:
            return []
        from bridges._inspect.search.weighing import weigh  # This imports NumPy, as JAX has.

        known = {memory.key for array in list(self._earlier.values()) for memory in weigh(array)}
        records = {
            memory.key: BlockRecord(memory.key, memory.nbytes, "jax", 0, _line_of(array))
            for array in new
            for memory in weigh(array)
            if memory.key not in known
        }
        return grouped(tuple(records.values()))


def _live() -> list[Any]:
    return registry["jax"].live_arrays() if "jax" in registry else []


def _line_of(array: Any) -> str:
    """JAX keeps the stack that made each array, with the innermost frame first."""
    for frame in array.traceback.frames if array.traceback else ():
        if sites.is_users_file(frame.file_name):
            return sites.describe(frame.file_name, frame.line_num)
    return sites.NO_LINE
