"""One pool on one device: its engine, its sources and its limit."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

from bridges._cuda import api
from bridges._cuda.context import BesideCapture, gpus
from bridges._engine.blocks import Block
from bridges._engine.engine import Engine
from bridges._engine.source import Source, Usage
from bridges._policy.options import Settings
from bridges._policy.supply import Supply
from bridges._sizes import in_bytes

# Those of every pool, installed or not, that may have memory to give back.
device_pools: weakref.WeakSet[DevicePool] = weakref.WeakSet()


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
            self.supply = Supply(self.engine, settings.kind.open(device))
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
        self._hold(hold_bytes, options.stream_safe)
        if limit != self.limit:
            self.engine.drain()
            self.supply.limit = limit
            self.renew_source()
            if limit is not None and (self.usage().reserved or 0) > limit:
                self._trim_sources()
            self.announce()

    def renew_source(self) -> None:
        """Let the source follow the limit and the user's settings, if need be by a successor."""
        with self.working():
            source = self.engine.at_work(self.source.renewed, self.limit)
        if source is not self.source:
            self.change_source(source)

    def change_source(self, source: Source) -> None:
        """Take new blocks from `source`. Older ones go back to their own as they are freed."""
        with self.working():
            self.engine.at_work(self.supply.change_source, source)
            self._hold(self.engine.held.limit, self.engine.held.safe)
            self.engine.drain()
            self.engine.at_work(self.supply.trim_earlier)

    def announce(self) -> None:
        for listener in tuple(self.settings.listeners) if self.is_open else ():
            with self.working():
                listener(self)

    def trim(self) -> int | None:
        """Give the card all that is held or idle, and return the bytes that it got."""
        before = self.usage().reserved
        self.engine.drain()
        self._trim_sources()
        after = self.usage().reserved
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
        self.engine.write_off()
        self._hold(0, self.engine.held.safe)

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

    def _hold(self, hold_limit: int, stream_safe: bool) -> None:
        for source in self.supply.sources():
            source.hold_limit, source.stream_safe = hold_limit, stream_safe
        self.engine.configure(hold_limit, stream_safe)

    def _trim_sources(self) -> None:
        with self.working():
            self.engine.at_work(self.supply.trim)
        self.announce()  # A source may have replaced what a library reaches natively.

    def _available_bytes(self) -> int:
        supply, usage = self.supply, self.supply.usage()
        in_use = supply.bytes_in_use() + self.engine.held.graph_bytes()
        free = gpus[self.device].free_bytes()
        free += max(usage.reserved or 0, supply.used(usage)) - in_use
        limits = (limit - in_use for limit in (self.limit, usage.limit) if limit is not None)
        return max(0, min(free, self.card_bytes, *limits))


def pool_of(block: Block) -> DevicePool:
    pool: DevicePool = block._engine.pool
    return pool
