"""Finding the block around an address. The driver knows only the slab that it was cut from."""

from __future__ import annotations

from bridges._cuda.memory import Location
from bridges._engine.engine import engines


def check(ptr: int, nbytes: int, where: Location, what: str) -> None:
    """Raise ValueError if `nbytes` from `ptr` run past the end of the allocation there."""
    end = _end_of_block_around(ptr, what) or where.end
    if ptr + nbytes > end:
        raise ValueError(
            f"{what} needs {nbytes:,} bytes at {ptr:#x}, but the allocation there ends after "
            f"{max(0, end - ptr):,}"
        )


def start_of_block_around(ptr: int) -> int | None:
    regions = (engine.index.around(ptr) for engine in engines.copy())
    return next((region.ptr for region in regions if region), None)


def _end_of_block_around(ptr: int, what: str) -> int | None:
    for engine in engines.copy():
        if region := engine.index.around(ptr):
            block = engine.allocations.get(region.ptr)
            if block is None:
                raise ValueError(f"{what} is at {ptr:#x}, which has been freed")
            return block.ptr + block.nbytes
    return None
