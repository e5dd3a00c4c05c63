"""What libraries call. A request goes to the held regions, to the source, and then to recovery.

Between a source's answer and the caller, a block passes only through compiled code. No signal
handler can run there, so Ctrl-C cannot make us lose it.
"""

from __future__ import annotations

from typing import Any

from bridges._base.sizes import whole
from bridges._cuda.streams import handle_of
from bridges._pool import borrowed, crowding, recovery
from bridges._pool.block import Block
from bridges._pool.device import DevicePool, device_pools
from bridges._pool.fences import KnownStream
from bridges._pool.held import BATCH_BLOCKS
from bridges._pool.refusal import error_for
from bridges._pool.source import ANYWHERE
from bridges._pool.streams import our_capture_here
from bridges._pool.turns import NUMBAS_SHARE
from bridges._pool.uses import expose, fix_last_owner

_LARGEST = 1 << 60  # No source has this much, and sums of such sizes still fit in 64 bits.
_BYTES_WORTH_A_SECOND = 8 << 30  # We wait this long for idle memory, rather than grow beside it.
_BLOCKS_BETWEEN_POLLS = 512  # This is a power of two, because a division would be slow.
_SMALL = 1 << 20
_ROOMIEST = 8  # When it must, a request takes a region of up to this many times its size.


def allocate(pool: DevicePool, nbytes: int, library: str, home: KnownStream | None) -> Block:
    """A block that is ready on its `home` stream, or with None on every stream."""
    if type(nbytes) is not int or not 0 < nbytes <= _LARGEST:
        nbytes = whole(nbytes, "the size")
        if not nbytes:
            return pool.unlisted(Block.__new__(Block), 0, 0, library)
        if nbytes > _LARGEST:
            raise error_for(pool, nbytes, library, hopeless=True)
    if pool.streams.captures.in_progress and pool.on_card:
        capture = our_capture_here()
        if capture is not None and capture.allocate is not None:
            in_graph: Block = capture.allocate(nbytes, library)
            return in_graph
    if home is None and not pool.held.is_safe:
        return allocate_exposed(pool, nbytes, library, None)
    if not (pool.blocks_made + 1) & (_BLOCKS_BETWEEN_POLLS - 1):
        _poll(pool, home)  # A loop that always finds a ready region must still move the rest along.
    block = pool.reuse(nbytes, _most_for(pool, nbytes), library, home)
    if block is None:
        block = _allocate_slowly(pool, nbytes, library, home)
    if home is not None and home.owner is None and home is not pool.streams.legacy:
        fix_last_owner(block)  # No other thread could record a fence on this stream.
    return block


def allocate_exposed(pool: DevicePool, nbytes: int, library: str, stream: Any) -> Block:
    """For an address that the user holds. `stream` matters only with `stream_safe=False`."""
    home = None
    if not pool.held.is_safe:
        home = pool.streams.find(handle_of(stream))
        if home.owner is None and home is not pool.streams.legacy:
            home.owner = stream
    block = allocate(pool, nbytes, library, home)
    expose(block, ANYWHERE)
    return block


def make_room(pool: DevicePool, nbytes: int, library: str) -> None:
    """For a library that calls the source natively: raise unless it now has room."""
    if not recovery.could_fit(pool, nbytes):
        raise error_for(pool, nbytes, library, hopeless=True)
    remedies = recovery.remedies(pool, nbytes, library)
    while not pool.has_room(nbytes):
        next(remedies)


def _poll(pool: DevicePool, home: KnownStream | None) -> None:
    borrowed.poll(pool.device)
    if pool.held.is_any_unfinished():
        pool.call_held(pool.held.poll, home)


def _most_for(pool: DevicePool, nbytes: int) -> int:
    """The largest region that may serve a request. The smaller, the more it may have to spare."""
    least = pool.supply.rounded(nbytes)
    spare = least >> (2 if least <= _SMALL else 3) if least < pool.held.batch_bytes else 0
    return least + (spare & -pool.supply.source.granularity)


def _most_if_short(pool: DevicePool, nbytes: int) -> int:
    return min(_ROOMIEST * nbytes, nbytes + pool.held.limit)


def _allocate_slowly(
    pool: DevicePool, nbytes: int, library: str, home: KnownStream | None
) -> Block:
    held, source = pool.held, pool.supply.source
    pool.streams.gpu.adopt_thread()
    if pool.is_unused():
        device_pools.add(pool)
    borrowed.poll(pool.device)
    pool.catch_up()
    # One small region can keep a whole slab from a large request, so those go back first.
    is_large = source.caches and nbytes >= held.batch_bytes
    is_due = is_large or held.fresh >= BATCH_BLOCKS or held.fresh_bytes >= held.batch_bytes
    if held.is_any_unfinished() and (is_due or crowding.is_crowded(held)):
        block = _reuse_after_asking(pool, nbytes, library, home)
        if block is not None:
            return block
    if is_large and (held.finished.count or held.on_legacy.count):
        pool.call_held(held.give_ready, False)
    if max(nbytes, pool.surplus.in_new_slabs) >= pool.surplus.large or pool.is_unused():
        _make_way(pool, nbytes, library, home)
    if nbytes < held.batch_bytes >> 2 and pool.supply.limit is None:
        # If a ready region was only just too small, sizes are creeping up, so the next gets room.
        if held.has_ready(home, nbytes - (nbytes >> 4), nbytes):
            block = pool.take(nbytes, _most_for(pool, nbytes), library, home)
            if block is not None:
                return block
    if nbytes > pool.card_bytes or pool.supply.limit is not None:
        if not recovery.could_fit(pool, nbytes):
            raise error_for(pool, nbytes, library, hopeless=True)
    block = pool.take(nbytes, nbytes, library, home)
    return _recover(pool, nbytes, library, home) if block is None else block


def _reuse_after_asking(
    pool: DevicePool, nbytes: int, library: str, home: KnownStream | None
) -> Block | None:
    held, most = pool.held, _most_for(pool, nbytes)
    pool.call_held(held.poll, home)
    block = pool.reuse(nbytes, most, library, home)
    if block is not None or home is None:
        return block
    if held.is_any_unfinished() and nbytes >= held.batch_bytes:
        # A source that cannot grow frees its slabs, and so waits for every stream.
        with pool.working():
            if pool.streams.gpu.free_bytes() < nbytes:
                return _reuse_at_any_price(pool, nbytes, library, home)
    if crowding.is_crowded(held):
        crowding.wait_for_room(held)
        pool.call_held(held.poll, home)
    if crowding.is_crowded(held):
        fifth = pool.card_bytes // NUMBAS_SHARE
        keeps_newest = held.guessed.nbytes + held.handed.nbytes <= fifth
        if held.used.nbytes > fifth:
            pool.call_held(held.order_home, home)
        pool.call_held(held.drop_guesses, held.limit // 2, crowding.MOST_GUESSED // 2, keeps_newest)
    block = pool.reuse(nbytes, most, library, home)
    ready = held.at_home.get(home)
    if block is None and ready is not None and ready.nbytes > held.limit:
        block = pool.reuse(nbytes, _most_if_short(pool, nbytes), library, home)
    return block


def _reuse_at_any_price(
    pool: DevicePool, nbytes: int, library: str, home: KnownStream
) -> Block | None:
    """Memory is short. Reuse what the block's own library would, with no wait for the device."""
    crowding.wait_for_room(pool.held)
    pool.call_held(pool.held.poll, home)
    pool.call_held(pool.held.order_home, home)
    pool.call_held(pool.held.drop_guesses, 0, 0, False)
    return pool.reuse(nbytes, _most_if_short(pool, nbytes), library, home)


def _make_way(pool: DevicePool, nbytes: int, library: str, home: KnownStream | None) -> None:
    """Keep the source from growing beside idle memory, where that can be done safely."""
    streams = pool.streams
    if not pool.held.is_safe or streams.captures.pauses or pool.is_locked_here():
        return
    if home is None and nbytes >= pool.source.terms.large_bytes:
        if pool.usage().idle_bytes() >= nbytes:
            streams.waits.briefly(streams.is_legacy_idle, nbytes / _BYTES_WORTH_A_SECOND, False)
    with pool.working():
        is_due = pool.surplus.would_grow_beside_idle(nbytes, library, home is streams.legacy)
    if is_due:
        pool.call_held(pool.surplus.give_back)
        pool.announce()  # A source may have replaced what a library reaches natively.


def _recover(pool: DevicePool, nbytes: int, library: str, home: KnownStream | None) -> Block:
    block = None
    if pool.held.count():  # These first steps do not wait for the device.
        block = None if home is None else _reuse_at_any_price(pool, nbytes, library, home)
        if block is None:
            pool.drain(False)
            block = pool.take(nbytes, nbytes, library, home)
    remedies = recovery.remedies(pool, nbytes, library)
    while block is None:
        next(remedies)
        block = pool.take(nbytes, nbytes, library, home)
    return block
