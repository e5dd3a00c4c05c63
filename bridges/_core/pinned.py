"""Page-locked host memory, cached because pinning it takes milliseconds."""

from __future__ import annotations

import dataclasses
from typing import Any

from bridges._core.driver import memory
from bridges._core.lane import Usage
from bridges._core.options import Options
from bridges._core.pool import Pool
from bridges._core.streams import Stream
from bridges._sizes import MIB

CACHE_BYTES = 256 * MIB


class PinnedPool(Pool):
    _name = "pinned"
    _merges = _stream_ordered = _on_card = False

    def __init__(self) -> None:
        super().__init__()
        self._options = Options(hold_limit=CACHE_BYTES)

    def follow(self, options: Options) -> None:
        self._configure(dataclasses.replace(self._options, stream_safe=options.stream_safe))

    def _take(self, nbytes: int, device: int, stream: Stream) -> tuple[int, object]:
        return memory.allocate_pinned(nbytes), None

    def _give(self, ptr: int, nbytes: int, handle: Any, device: int) -> None:
        memory.free_pinned(ptr)

    def _usage(self, device: int) -> Usage:
        lane = self._lanes.get(device)
        return Usage(lane.taken_bytes if lane else 0)


pinned = PinnedPool()
