"""A DEBUG record on the "bridges" logger for each allocation and free."""

from __future__ import annotations

import logging

from bridges._pool.block import Block, observers

_logger = logging.getLogger("bridges")


class _Log:
    def taken(self, block: Block) -> None:
        self._write("allocate", block)

    def freed(self, block: Block) -> None:
        self._write("free", block)

    @staticmethod
    def _write(verb: str, block: Block) -> None:
        figures = block.nbytes, block.ptr, block.device, block.library
        _logger.debug(f"{verb} %d bytes at %#x on GPU %d for %s", *figures)


_observer = _Log()


class _LevelCache(dict[int, bool]):
    """Stands in for the logger's own cache, which `logging` clears whenever any level changes.

    That is how we hear of a change without asking at every allocation.
    """

    def clear(self) -> None:
        super().clear()
        _follow()


def _follow() -> None:
    wanted = _logger.getEffectiveLevel() <= logging.DEBUG
    if wanted and _observer not in observers:
        observers.append(_observer)
    elif not wanted and _observer in observers:
        observers.remove(_observer)


def follow_level() -> None:
    """Under a `logging` that has no such cache, the level counts as it is when a pool is made."""
    if type(vars(_logger).get("_cache")) is dict:
        vars(_logger)["_cache"] = _LevelCache()
    _follow()
