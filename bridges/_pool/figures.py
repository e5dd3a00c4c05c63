"""Reading a snapshot off one pool on one device."""

from __future__ import annotations

import dataclasses
import itertools
import weakref

from bridges._cuda.context import gpus
from bridges._pool import borrowed, card
from bridges._pool.block import Block
from bridges._pool.device import DevicePool
from bridges._reports.snapshot import BlockRecord, Snapshot

_serials = itertools.count(1)


class PeakWatch:
    """The highest that snapshots have seen since it was made, native allocations included."""

    def __init__(self, pool: DevicePool) -> None:
        self.nbytes = 0
        with pool.working():
            pool.locked(pool.supply.restart_peak)
        _watches.setdefault(pool, []).append(weakref.ref(self))


_watches: weakref.WeakKeyDictionary[DevicePool, list[weakref.ref[PeakWatch]]] = (
    weakref.WeakKeyDictionary()
)


def read(pool: DevicePool, *, blocks: bool = True) -> Snapshot:
    """The pool's own figures. What the libraries have to say is not in them."""
    borrowed.poll(pool.device)
    with pool.working():
        return pool.locked(_read, pool, blocks)


def with_card(now: Snapshot, pool: DevicePool) -> Snapshot:
    used = pool.card_bytes - (now.card_free_bytes or 0)
    return dataclasses.replace(now, card=card.parts(pool, used))


def used_bytes(pool: DevicePool) -> int:
    """What the sources count as in use, without the blocks that are only held."""
    with pool.working():
        return pool.locked(pool.supply.bytes_in_use)


def native_bytes(pool: DevicePool) -> int:
    """Without the lock, a region on its way from the source or back would pass for native."""
    supply = pool.supply
    with pool.working():
        return pool.locked(lambda: supply.used(supply.usage()) - supply.taken_bytes())


def available_bytes(pool: DevicePool) -> int:
    """What could still be allocated: the card's free memory and our idle memory."""
    with pool.working():
        return pool.locked(_available_bytes, pool)


def is_host_visible(pool: DevicePool) -> bool:
    if not pool.source.located:
        pool.has_room(1)
    return pool.source.host_visible


def _available_bytes(pool: DevicePool) -> int:
    supply, usage = pool.supply, pool.supply.usage()
    in_use = supply.bytes_in_use() + sum(pool.held.graphs().values())
    free = supply.free_bytes()
    free += usage.also_idle + max(usage.reserved or 0, supply.used(usage)) - in_use
    limits = (limit - in_use for limit in (pool.limit, usage.limit) if limit is not None)
    return max(0, min(free, pool.card_bytes, *limits))


def _read(pool: DevicePool, blocks: bool) -> Snapshot:
    supply = pool.supply
    usage = supply.usage()
    native = None if usage.used is None else max(0, usage.used - supply.taken_bytes())
    live = pool.live_bytes + (native or 0)
    peak = max(live, supply.native_peak(usage))
    pool.peak_bytes = max(pool.peak_bytes, peak)
    for reference in list(watches := _watches.get(pool, [])):
        if watch := reference():
            watch.nbytes = max(watch.nbytes, peak)
        else:
            watches.remove(reference)
    return Snapshot(
        pool=pool.state.name,
        device=pool.device,
        live_bytes=live,
        held_bytes=sum(region.nbytes for region in pool.held.regions()),
        reserved_bytes=usage.reserved,
        peak_bytes=pool.peak_bytes,
        blocks=tuple(map(record, pool.blocks())) if blocks else (),
        native_bytes=native,
        limit_bytes=min((n for n in (pool.limit, usage.limit) if n is not None), default=None),
        card_free_bytes=gpus[pool.device].free_bytes(),
        card_total_bytes=pool.card_bytes,
        source=pool.state.home.name if pool.source.why_unavailable() else pool.source.name,
    )


def record(block: Block) -> BlockRecord:
    block._serial = block._serial or next(_serials)
    return BlockRecord(block.ptr, block.nbytes, block.library, block._serial, block._line)
