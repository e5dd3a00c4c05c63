"""Reading a snapshot off one pool on one device."""

from __future__ import annotations

import dataclasses
import itertools
import weakref

from bridges._cuda.context import gpus
from bridges._engine.blocks import Block
from bridges._policy import card
from bridges._policy.device_pool import DevicePool
from bridges._reports.snapshot import BlockRecord, Snapshot

_serials = itertools.count(1)


class PeakWatch:
    """The highest that snapshots have seen since it was made, native allocations included."""

    def __init__(self, pool: DevicePool) -> None:
        self.nbytes = 0
        with pool.working():
            pool.engine.locked(pool.supply.restart_peak)
        _watches.setdefault(pool, []).append(weakref.ref(self))


_watches: weakref.WeakKeyDictionary[DevicePool, list[weakref.ref[PeakWatch]]] = (
    weakref.WeakKeyDictionary()
)


def read(pool: DevicePool, *, blocks: bool = True) -> Snapshot:
    """The pool's own figures. What the libraries have to say is not in them."""
    pool.engine.watched.count_some()
    with pool.working():
        return pool.engine.locked(_read, pool, blocks)


def with_card(now: Snapshot, pool: DevicePool) -> Snapshot:
    used_bytes = pool.card_bytes - (now.card_free_bytes or 0)
    return dataclasses.replace(now, card=card.parts(pool, used_bytes))


def _read(pool: DevicePool, blocks: bool) -> Snapshot:
    engine, supply = pool.engine, pool.supply
    usage = supply.usage()
    native = None if usage.used is None else max(0, usage.used - supply.taken_bytes())
    live = engine.live_bytes + (native or 0)
    peak = max(live, supply.native_peak(usage))
    engine.peak_bytes = max(engine.peak_bytes, peak)
    for reference in list(watches := _watches.get(pool, [])):
        if watch := reference():
            watch.nbytes = max(watch.nbytes, peak)
        else:
            watches.remove(reference)
    return Snapshot(
        pool=pool.settings.name,
        device=pool.device,
        live_bytes=live,
        held_bytes=sum(region.nbytes for region in supply.held()),
        reserved_bytes=usage.reserved,
        peak_bytes=engine.peak_bytes,
        blocks=tuple(map(record, engine.blocks())) if blocks else (),
        native_bytes=native,
        limit_bytes=min((n for n in (pool.limit, usage.limit) if n is not None), default=None),
        card_free_bytes=gpus[pool.device].free_bytes(),
        card_total_bytes=pool.card_bytes,
        source=pool.source_name(),
    )


def record(block: Block) -> BlockRecord:
    block._serial = block._serial or next(_serials)
    return BlockRecord(block.ptr, block.nbytes, block.library, block._serial, block._line)
