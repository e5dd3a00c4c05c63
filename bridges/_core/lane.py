"""One pool on one device: the allocation path and its counters."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from bridges._core import captures, loans, recovery
from bridges._core.block import Block, Chunk, observers
from bridges._core.client import clients, statuses
from bridges._core.driver import api, memory
from bridges._core.driver.context import beside_capture, gpus
from bridges._core.holding import Holding, holdings
from bridges._core.streams import DEFAULT, Stream, as_stream
from bridges._reports.snapshot import BlockRecord, HeapStats, Snapshot
from bridges._sizes import LARGEST, in_bytes, whole
from bridges.errors import DriverError

if TYPE_CHECKING:
    from bridges._core.pool import Pool

AnyBlock = TypeVar("AnyBlock", bound=Block)

_serials = itertools.count(1)
_NOTHING = contextlib.nullcontext()


class Usage(NamedTuple):
    """What the pool underneath says of itself, in bytes."""

    reserved: int | None = None
    used: int | None = None  # by us, held blocks included, and by native users
    most_used: int | None = None
    limit: int | None = None  # one that it was given by someone else


class Lane:
    def __init__(self, pool: Pool, device: int) -> None:
        self.pool = pool
        self.device = device
        self.allocations = pool.allocations
        self.holding = Holding(device, self._give, self._live_chunks)
        self.holding.tiny = pool._apart_below
        self.live_bytes = self.peak_bytes = 0
        # What the pool underneath counts as ours: live and held, rounded as it rounds.
        self.taken_bytes = self._most_taken = 0
        self.peaks_since: dict[object, int] = {}
        self.limit: int | None = None
        self.library_limit: int | None = None  # CuPy's, while another pool serves CuPy
        self._located = False
        self.card_bytes = gpus[device].total_bytes
        with self.working():
            pool._open(device)
            pool._restart_peak(device)
            self._most_used_before = self.usage().most_used or 0
        self.configure()
        recovery.lanes.add(self)

    def take(self, nbytes: int, library: str, stream: Stream | None = None) -> Block:
        # The hot path: a block of a size that was freed before costs no further call.
        stack = self.holding.idle.get(nbytes)
        if stack:
            chunk = stack.pop()
            nbytes = chunk.nbytes
        else:
            if type(nbytes) is not int or not 0 <= nbytes <= LARGEST:
                nbytes = whole(nbytes, "the size")
            if not nbytes:
                return self.unlisted(Block, 0, 0, library)
            capture = captures.ours_here() if captures.active and self.pool._on_card else None
            if capture and capture.supplier:
                return capture.supplier(nbytes, library)
            chunk = self.holding.near_fit(nbytes) or self._supply(nbytes, library, stream)
        block = Block()
        block._lane = self
        block._chunk = chunk
        block.library = library
        block.nbytes = nbytes
        block.ptr = chunk.ptr
        self.allocations[chunk.ptr] = block
        self.live_bytes = live = self.live_bytes + nbytes
        if live > self.peak_bytes:
            self.peak_bytes = live
        if observers:
            for observer in observers.copy():
                observer.taken(block)
        return block

    def unlisted(self, kind: type[AnyBlock], ptr: int, nbytes: int, library: str) -> AnyBlock:
        """A block that has none of the pool's memory."""
        block = kind()
        block._lane, block._chunk = self, None
        block.ptr, block.nbytes, block.library = ptr, nbytes, library
        return block

    def _supply(self, nbytes: int, library: str, stream: Stream | None) -> Chunk:
        api.start()
        holding = self.holding
        if captures.active or not holding.safe:
            current = captures.current_streams.get(library)
            stream = stream or (as_stream(current()) if current else DEFAULT)
        reusable = None
        if captures.active and stream:
            mine = (c.reusable for c in captures.in_progress() if c.handle == stream.handle)
            reusable = next(mine, None)
            if reusable and (chunk := holding.reclaim(nbytes, reusable)):
                return chunk
        holding.make_room(nbytes, merges=self.pool._merges)
        if chunk := holding.near_fit(nbytes):
            return chunk
        loans.poll()
        chunk = recovery.insist(self, nbytes, library, lambda: self._fetch(nbytes, stream))
        if reusable is not None:
            reusable.add(chunk)
        return chunk

    def _fetch(self, nbytes: int, stream: Stream | None) -> Chunk:
        """One attempt to get a chunk from the pool underneath."""
        gpu, holding, limit = gpus[self.device], self.holding, self.limit
        paused = captures.paused()
        if holding.safe or paused or not stream:
            stream = gpu.stream
        with gpu.current(), beside_capture() if paused else _NOTHING:
            before = self.usage() if limit is not None else None
            if limit is not None and before and self._used(before) + nbytes > limit:
                raise MemoryError
            ptr, handle = self.pool._take(nbytes, self.device, stream)
            chunk = Chunk(ptr, nbytes, handle)
            rounded = self.rounded(nbytes)
            self.taken_bytes += rounded
            self._most_taken = max(self._most_taken, self.taken_bytes)
            holdings.add(holding)
            try:
                if limit is not None and before:
                    self._keep_to(limit, before)
                if not self._located:
                    where = memory.locate(ptr)
                    holding.host_visible, self._located = not where or where.host_visible, True
                if stream is gpu.stream and self.pool._stream_ordered:
                    gpu.catch_up(stream.handle, on_host=paused or holding.host_visible)
            except BaseException:
                self._give(chunk)
                raise
        return chunk

    def _keep_to(self, limit: int, before: Usage) -> None:
        """Raise MemoryError if the chunk just taken has carried the pool past its limit."""
        allowed = max(limit, before.reserved or 0)
        if (self.usage().reserved or 0) > allowed:
            self.pool._trim(self.device)
        usage = self.usage()
        if self._used(usage) > limit or (usage.reserved or 0) > allowed:
            raise MemoryError

    def _give(self, chunk: Chunk) -> None:
        rounded = self.rounded(chunk.nbytes)
        handle, chunk.handle = chunk.handle, None
        self.taken_bytes -= rounded
        try:
            self.pool._give(chunk.ptr, chunk.nbytes, handle, self.device)
        except (DriverError, MemoryError):  # it was not freed, so it is held for another try
            chunk.handle, chunk.reusable = handle, False
            self.taken_bytes += rounded
            self.holding.start_over([chunk])
            raise
        if not self.taken_bytes:
            holdings.discard(self.holding)
            if self.taken_bytes:  # another thread has just fetched
                holdings.add(self.holding)

    def try_out(self, nbytes: int) -> None:
        """Raise MemoryError unless the pool underneath has room for `nbytes`."""
        with self.working():
            self._give(self._fetch(nbytes, None))

    def is_host_visible(self) -> bool:
        if not self._located:
            with contextlib.suppress(MemoryError):
                self.try_out(1)
        return self.holding.host_visible

    def configure(self) -> None:
        options = self.pool._options
        limit = None if options.limit is None else in_bytes(options.limit, self.card_bytes)
        limit = min((n for n in (limit, self.library_limit) if n is not None), default=None)
        holds = self.pool._holds or options.hold_limit is not None
        hold_bytes = options.hold_bytes(self.card_bytes, limit) if holds else 0
        self.holding.configure(hold_bytes, options.stream_safe)
        if limit != self.limit:
            self.limit = limit
            self.holding.drain()
            with self.working():
                self.pool._set_limit(self.device, limit)
                if limit is not None and (self.usage().reserved or 0) > limit:
                    self.pool._trim(self.device)
            self.announce()

    def renew(self) -> None:
        """The pool now draws on something else, so none of its present chunks may serve again."""
        for chunk in (*self._live_chunks(), *self.holding.chunks()):
            chunk.reusable = False
        self.holding.drain()
        self._located = False

    def announce(self) -> None:
        for client in tuple(clients.values()):
            if client.pool is self.pool and self.pool._lanes.get(self.device) is self:
                with self.working():
                    client.serve(self)

    def trim(self) -> int | None:
        with self.working():
            before = self.usage().reserved
            self.holding.drain()
            self.pool._trim(self.device)
            after = self.usage().reserved
        return None if before is None or after is None else max(0, before - after)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """The conditions under which a pool's hooks may be called."""
        api.start()
        with gpus[self.device].current(), beside_capture():
            yield

    def usage(self) -> Usage:
        return Usage(*self.pool._usage(self.device))

    def rounded(self, nbytes: int) -> int:
        return nbytes + -nbytes % self.pool._granularity

    def _used(self, usage: Usage) -> int:
        return max(self.taken_bytes, usage.used or 0)

    def blocks(self) -> list[Block]:
        return [block for block in list(self.allocations.values()) if block._lane is self]

    def _live_chunks(self) -> list[Chunk]:
        return [chunk for block in self.blocks() if (chunk := block._chunk)]

    def held_bytes(self) -> int:
        return sum(self.rounded(chunk.nbytes) for chunk in self.holding.chunks())

    def available_bytes(self) -> int:
        """What could still be allocated: the card's free memory and our idle memory."""
        with self.working():
            usage, free = self.usage(), gpus[self.device].free_bytes()
        in_use = self._used(usage) - self.held_bytes() + self.holding.graph_bytes()
        free += max(usage.reserved or 0, self._used(usage)) - in_use
        limits = (limit - in_use for limit in (self.limit, usage.limit) if limit is not None)
        return max(0, min(free, self.card_bytes, *limits))

    def watch_peak(self, watcher: object) -> Snapshot:
        """From now on, snapshots keep `peaks_since[watcher]` up with the native users' peak."""
        now = self.snapshot(blocks=False)
        with self.working():
            self.pool._restart_peak(self.device)
            self._most_taken, self._most_used_before = self.taken_bytes, self.usage().most_used or 0
        self.peaks_since[watcher] = 0
        return now

    def snapshot(self, *, blocks: bool = True) -> Snapshot:
        with self.working():
            usage, card_free = self.usage(), gpus[self.device].free_bytes()
            heaps = [client.heap_stats(self.device) for client in tuple(clients.values())]
        native = None if usage.used is None else max(0, usage.used - self.taken_bytes)
        live = self.live_bytes + (native or 0)
        # The pool's own high mark also counts held blocks, so it stands only if natives set it.
        most_used = usage.most_used or 0
        native_peak = most_used if most_used > max(self._most_taken, self._most_used_before) else 0
        self.peak_bytes = max(self.peak_bytes, live, native_peak)
        for watcher, peak in tuple(self.peaks_since.items()):
            self.peaks_since[watcher] = max(peak, live, native_peak)
        return Snapshot(
            pool=self.pool._name,
            device=self.device,
            live_bytes=live,
            held_bytes=sum(chunk.nbytes for chunk in self.holding.chunks()),
            reserved_bytes=usage.reserved,
            peak_bytes=self.peak_bytes,
            blocks=tuple(map(record, self.blocks())) if blocks else (),
            libraries=statuses(self.pool, self.device),
            native_bytes=native,
            limit_bytes=min((n for n in (self.limit, usage.limit) if n is not None), default=None),
            card_free_bytes=card_free,
            card_total_bytes=self.card_bytes,
            nrt=HeapStats.total(heaps),
        )


def record(block: Block) -> BlockRecord:
    if not hasattr(block, "_serial"):
        block._serial = next(_serials)
    line = getattr(block, "_line", None)
    return BlockRecord(block.ptr, block.nbytes, block.library, block._serial, line)
