"""A DEBUG record on the "bridges" logger for each allocation and free."""

from __future__ import annotations

import logging

from bridges._pool.block import Block

logger = logging.getLogger("bridges")
# Here `logging` remembers which levels are on, until any level changes. Looking is five times as
# quick as asking. Where there is no entry, a call of `debug` makes one.
levels: dict[int, bool] = getattr(logger, "_cache", {})


class Log:
    def taken(self, block: Block) -> None:
        self._write("allocate", block)

    def freed(self, block: Block) -> None:
        self._write("free", block)

    @staticmethod
    def _write(verb: str, block: Block) -> None:
        figures = block.nbytes, block.ptr, block.device, block.library
        logger.debug(f"{verb} %d bytes at %#x on GPU %d for %s", *figures)
