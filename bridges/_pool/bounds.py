"""Finding the block around an address. The driver knows only the slab that it was cut from."""

from __future__ import annotations

from bridges._cuda.memory import Location
from bridges._pool.block import Block
from bridges._pool.device import pools_with_regions


def check(ptr: int, nbytes: int, where: Location, what: str) -> None:
    """Raise ValueError if `nbytes` from `ptr` run past the end of the allocation there."""
    block, end = block_around(ptr), where.end
    if block is not None:
        end = block.ptr + block.nbytes
    elif is_ours(ptr):
        raise ValueError(f"{what} is at {ptr:#x}, which has been freed")
    if ptr + nbytes > end:
        raise ValueError(
            f"{what} needs {nbytes:,} bytes at {ptr:#x}, but the allocation there ends after "
            f"{max(0, end - ptr):,}"
        )


def is_ours(ptr: int) -> bool:
    """Whether the address is in a block that is live or held."""
    return any([pool.index.around(ptr) is not None for pool in pools_with_regions.copy()])


def block_around(ptr: int) -> Block | None:
    """The live block, of any pool, that has this address."""
    for pool in pools_with_regions.copy():
        if (block := pool.allocations.get(ptr)) is not None:
            return block
        region = pool.index.around(ptr)
        if region is not None:
            return pool.allocations.get(region.ptr)
    return None
