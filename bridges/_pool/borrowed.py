"""Another library's memory, borrowed for a view or a kernel.

A loan is a block with no memory of ours, whose region keeps the other library's buffer alive. So it
notes its streams and waits for its fences as any block does, and giving it back drops the buffer.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

from bridges._pool import crowding
from bridges._pool.block import Block, Owner, own
from bridges._pool.device import DevicePool
from bridges._pool.options import Options, SourceKind
from bridges._pool.source import Region, Source
from bridges._pool.state import PoolState


class _Lenders(Source):
    def __init__(self, device: int) -> None:
        super().__init__(device, "borrowed")
        self.is_quiet, self.reusable = True, False


loans = PoolState(SourceKind("borrowed", _Lenders, on_card=False))
# A loan lasts for as long as the program holds the array. Until then it costs no fence.
_watched: dict[tuple[int, int], tuple[Any, Owner]] = {}


def borrow(array: object, buffer: object, base: int, nbytes: int, device: int) -> Owner:
    """Keep `buffer`, which owns `nbytes` from `base`, until the GPU is done with that memory.

    `array` is the object through which the program holds it. If that is the buffer itself, we
    cannot hear of its end, so this loan ends when its owner, which we return, is collected.
    """
    key = id(array), base
    entry = _watched.get(key)
    if entry is not None:
        return entry[1]
    pool = loans.on(device)
    poll(device)
    if crowding.is_crowded(pool.held):
        _ease(pool)
    block = pool.unlisted(Block.__new__(Block), 0, nbytes, "")
    pool.fill(block, Region(pool.source, 0, nbytes or 1, buffer), None)
    loan = own(block)
    if array is not buffer and pool.held.is_safe:
        _watched[key] = weakref.ref(array, functools.partial(_watched.pop, key)), loan
    return loan


def poll(device: int) -> None:
    """Drop the buffers that the GPU is done with."""
    pool = loans.if_open(device)
    if pool is not None and pool.held.is_any_unfinished():
        pool.call_held(pool.held.poll, None)


def stop_watching() -> None:
    """End each loan that no view needs. JAX's `delete()` lets an array outlive its buffer."""
    for key in list(_watched):
        _watched.pop(key, None)


def drain() -> None:
    stop_watching()
    for pool in loans.opened():
        pool.drain()


def follow(options: Options) -> None:
    loans.configure(Options(stream_safe=options.stream_safe, hold_limit=options.hold_limit))


def _ease(pool: DevicePool) -> None:
    crowding.wait_for_room(pool.held)
    pool.call_held(pool.held.poll, None)
    if crowding.is_crowded(pool.held):
        pool.call_held(
            pool.held.drop_guesses, pool.held.limit // 2, crowding.MOST_GUESSED // 2, True
        )
