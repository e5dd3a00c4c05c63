"""What we do when too much is held: the only waits that the pool makes of its own accord.

A wait with no end is made only where the library would have made one without us. Any other is
brief, and then the pool grows or gives up a guess.
"""

from __future__ import annotations

from bridges._pool.fences import Fence
from bridges._pool.held import MOST_READY, WAIT_BLOCKS, Held
from bridges._pool.ready import by_age
from bridges._pool.source import LARGE_BYTES, Region
from bridges._pool.streams import BRIEFLY
from bridges._pool.waiting import Lines

MOST_GUESSED = 512
_FOR_A_KERNEL = 0.1  # Seconds. A kernel that is known to use a block is worth more than a guess.


def wait_as_numba_would(held: Held, is_turn: bool) -> bool:
    """For blocks that are Numba's, or whose address has left. Returns whether it has waited."""
    awaited, streams = held.awaited, held.streams
    if not awaited.count or streams.captures.pauses:
        return False
    if is_turn and (awaited.nbytes >= held.wait_bytes or awaited.count >= MOST_READY):
        with streams.gpu.working():
            for region in _all_but_the_newest(awaited, held.wait_bytes // 2, MOST_READY // 2):
                for fence in reversed(region.fences or []):
                    fence.wait()
        return True
    fences: list[Fence] = []
    if awaited.nbytes >= held.limit:  # The free of a large block does not wait for Numba's turn.
        if any([region.size >= min(held.limit, LARGE_BYTES) for region in awaited.newest()]):
            for region in _all_but_the_newest(awaited, held.limit // 2, MOST_READY):
                fences += region.fences or ()
    is_batch = is_turn and len(awaited.by_key.get(streams.every, ())) >= WAIT_BLOCKS
    if is_batch or any([fence.stream is streams.every for fence in fences]):
        if not streams.become_idle(False):
            return False
        streams.waits.for_all()
        return True
    return bool(fences) and _wait_briefly(held, fences, _FOR_A_KERNEL, False)


def is_crowded(held: Held) -> bool:
    """Whether too much waits for streams of which the blocks' own library would know nothing."""
    guessed = held.guessed.count + held.handed.count
    nbytes = held.used.nbytes + held.guessed.nbytes + held.handed.nbytes
    return nbytes > held.limit or guessed > MOST_GUESSED


def wait_for_room(held: Held) -> None:
    """Give the oldest of those blocks a moment, which is enough unless a stream is slow."""
    if held.streams.captures.pauses:
        return
    if held.used.nbytes > held.guessed.nbytes + held.handed.nbytes:
        _wait_briefly(held, _fences_of_oldest(held.used), _FOR_A_KERNEL, False)
    else:  # A loader must not be held to the pace of a stream that only may have its blocks.
        lines = held.guessed if held.guessed.count else held.handed
        _wait_briefly(held, _fences_of_oldest(lines), BRIEFLY, True)


def _fences_of_oldest(lines: Lines) -> list[Fence]:
    region = lines.oldest()[1]
    return [] if region is None else [*(region.fences or ()), *(region.guesses or ())]


def _all_but_the_newest(lines: Lines, nbytes: int, count: int) -> list[Region]:
    """The regions that must go, so that no more than these are left."""
    regions = sorted(lines.regions(), key=by_age)
    while regions and count and regions[-1].size <= nbytes:
        nbytes, count = nbytes - regions.pop().size, count - 1
    return regions


def _wait_briefly(held: Held, fences: list[Fence], seconds: float, always_rest: bool) -> bool:
    def is_done() -> bool:
        return all([fence.has_passed() for fence in fences])

    return held.streams.waits.briefly(is_done, seconds, always_rest)
