"""Finding the live block around an address. The driver knows only the slab that it was cut from."""

from __future__ import annotations

import bisect

from bridges._core.block import Block
from bridges._core.driver.memory import Location
from bridges._core.recovery import lanes

# Sorted when a search last failed. It may be stale, so a hit is checked and a miss sorts again.
_starts: list[int] = []


def block_around(ptr: int) -> Block | None:
    global _starts
    tables = list({id(lane.allocations): lane.allocations for lane in list(lanes)}.values())
    block = _covering(tables, ptr, ptr) or _covering(tables, _start_before(ptr), ptr)
    if block is None:
        _starts = sorted([start for table in tables for start in list(table)])
        block = _covering(tables, _start_before(ptr), ptr)
    return block


def _start_before(ptr: int) -> int:
    starts = _starts
    index = bisect.bisect(starts, ptr)
    return starts[index - 1] if index else 0


def _covering(tables: list[dict[int, Block]], start: int, ptr: int) -> Block | None:
    blocks = (table.get(start) for table in tables)
    return next((block for block in blocks if block and ptr < start + block.nbytes), None)


def _is_held(ptr: int) -> bool:
    chunks = (chunk for lane in list(lanes) for chunk in lane.holding.chunks())
    return any(0 <= ptr - chunk.ptr < chunk.nbytes for chunk in chunks)


def check(ptr: int, nbytes: int, where: Location, what: str) -> None:
    """Raise ValueError if `nbytes` from `ptr` run past the end of the allocation there."""
    block = block_around(ptr)
    if block is None and _is_held(ptr):
        raise ValueError(f"{what} is at {ptr:#x}, which has been freed")
    end = block.ptr + block.nbytes if block else where.end
    if ptr + nbytes > end:
        raise ValueError(
            f"{what} needs {nbytes:,} bytes at {ptr:#x}, but the allocation there ends after "
            f"{end - ptr:,}"
        )
