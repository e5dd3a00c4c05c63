"""One pool on one device: its engine, its sources and its limit."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from bridges._cuda import api
from bridges._cuda.context import BesideCapture, gpus
from bridges._engine.blocks import Block
from bridges._engine.engine import Engine
from bridges._engine.source import Source, Terms, Usage
from bridges._policy.options import Settings
from bridges._policy.supply import Supply
from bridges._sizes import MIB, in_bytes
from bridges._weak import WeakSet

_LARGE_BYTES = 128 * MIB
_PAGE_BYTES = 2 * MIB  # The driver hands memory out in pages of this size.

# Those of every pool, installed or not, that may have memory to give back.
device_pools: WeakSet[DevicePool] = WeakSet()


class DevicePool:
    def __init__(self, settings: Settings, device: int) -> None:
        self.settings = settings
        self.device = device
        self.on_card = settings.kind.on_card
        self.card_bytes = gpus[device].total_bytes
        self.is_open = True  # It is closed for good by a reset of the device.
        self.library_limit: int | None = None  # One that was set through a library's own call.
        self.engine = Engine(device, settings.allocations, self)
        with self.working():
            self._kind = settings.kind
            standby = functools.partial(settings.home.open, device)
            self.supply = Supply(self.engine, self._kind.open(device), standby)
        self.configure()
        device_pools.add(self)

    @property
    def source(self) -> Source:
        """Where new blocks come from."""
        return self.supply.source

    @property
    def limit(self) -> int | None:
        return self.supply.limit

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """The conditions under which a source may be called."""
        api.start()
        with gpus[self.device].current(), BesideCapture():
            yield

    def configure(self) -> None:
        """Follow the pool's options."""
        options = self.settings.options
        limit = None if options.limit is None else in_bytes(options.limit, self.card_bytes)
        limit = min((n for n in (limit, self.library_limit) if n is not None), default=None)
        holds = self.source.caches or options.hold_limit is not None
        hold_bytes = options.hold_bytes(self.card_bytes, limit) if holds else 0
        self.engine.configure(hold_bytes, options.stream_safe)
        is_new_limit = limit != self.limit
        if is_new_limit:
            self.engine.drain()
        large_bytes = min(_LARGE_BYTES, self.card_bytes // 256)
        terms = Terms(limit, options.stream_safe, hold_bytes, large_bytes, options.is_resting)
        self.follow_terms(terms)
        if is_new_limit:
            if limit is not None and (self.usage().reserved or 0) > limit:
                self._trim_sources()
            self.announce()

    def follow_terms(self, terms: Terms | None = None) -> None:
        """Have the source follow the terms and the user's settings, if need be by a successor."""
        with self.working():
            if self.engine.at_work(self.supply.follow, terms or self.supply.terms):
                self._leave_earlier_sources()

    def follow_kind(self) -> None:
        """Take new blocks from the pool's present kind of source. Older ones go back to theirs."""
        kind = self.settings.kind
        if kind is self._kind:
            return
        with self.working():
            if kind is self.settings.home:
                self.engine.at_work(self.supply.move_back)
            else:
                self.engine.at_work(self.supply.move_to, kind.open(self.device))
            self._kind = kind
            self.follow_terms()
            self._leave_earlier_sources()
        self.announce()

    def source_name(self) -> str:
        """That of the source which would serve a new block now."""
        return self.settings.home.name if self.source.why_unavailable() else self.source.name

    def announce(self) -> None:
        for listener in tuple(self.settings.listeners) if self.is_open else ():
            with self.working():
                listener(self)

    def trim(self, keep: int = 0) -> int | None:
        """Give the card all that is held or idle but `keep` bytes. Returns what it got."""
        before = self.usage().total_bytes()
        self.engine.drain()
        if not keep or self.usage().idle_bytes() > keep:
            self._trim_sources()
            # Most sources can only give back whole slabs, so what is to be kept is taken again.
            missing = (keep - self.usage().idle_bytes()) // _PAGE_BYTES * _PAGE_BYTES
            if missing > 0 and self.source.caches:
                with contextlib.suppress(MemoryError):
                    self.engine.try_out(self.supply.take, missing)
                self.source.new_slab_bytes = 0
        after = self.usage().total_bytes()
        return None if before is None or after is None else max(0, before - after)

    def rest(self) -> None:
        """The pool is no longer installed. If nothing is left in it, it need not be visited."""
        self.trim()
        if self.engine.is_unused():
            device_pools.discard(self)

    def close(self) -> None:
        """The device is about to be reset. Blocks that outlive that are given back as they die."""
        self.is_open = False
        device_pools.discard(self)
        with gpus[self.device].current():
            for source in self.supply.sources():
                source.close()
                source.terms, source.after_give = source.terms._replace(hold_limit=0), None
        self.engine.write_off()
        self.engine.configure(0, self.engine.held.safe)

    def usage(self) -> Usage:
        with self.working():
            return self.supply.usage()

    def used_bytes(self) -> int:
        """What the sources count as in use, without the blocks that are only held."""
        with self.working():
            return self.engine.locked(self.supply.bytes_in_use)

    def available_bytes(self) -> int:
        """What could still be allocated: the card's free memory and our idle memory."""
        with self.working():
            return self.engine.locked(self._available_bytes)

    def is_host_visible(self) -> bool:
        if not self.source.located:
            with contextlib.suppress(MemoryError):
                self.engine.try_out(self.supply.take, 1)
        return self.source.host_visible

    def _leave_earlier_sources(self) -> None:
        self.engine.drain()
        self.engine.fence(lambda _: self.supply.trim_others())

    def _trim_sources(self) -> None:
        with self.working():
            self.engine.at_work(self.supply.trim)
        self.announce()  # A source may have replaced what a library reaches natively.

    def _available_bytes(self) -> int:
        supply, usage = self.supply, self.supply.usage()
        in_use = supply.bytes_in_use() + self.engine.held.graph_bytes()
        free = gpus[self.device].free_bytes()
        free += usage.also_idle + max(usage.reserved or 0, supply.used(usage)) - in_use
        limits = (limit - in_use for limit in (self.limit, usage.limit) if limit is not None)
        return max(0, min(free, self.card_bytes, *limits))


def pool_of(block: Block) -> DevicePool:
    pool: DevicePool = block._engine.pool
    return pool
