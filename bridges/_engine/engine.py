"""One device's bookkeeping: handing blocks out, and moving freed ones along."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from bridges._cuda import api, captures, graphs, memory
from bridges._cuda.context import NOTHING, BesideCapture, Gpu, gpus
from bridges._cuda.streams import Stream
from bridges._engine.blocks import Block, LiveBlocks
from bridges._engine.held import HeldRegions
from bridges._engine.source import Region, Source
from bridges._engine.watched import Watched
from bridges._interrupts import absorb
from bridges._leak import leak
from bridges.errors import DriverError

Supplier = Callable[[int, Stream], Region]

# The engines that have memory, or are at work. Being listed here also keeps an engine from being
# collected, which would hand its regions back to their sources with no fence.
engines: set[Engine] = set()

_LONGEST_CHAIN = 10_000
_HIT_A_CAPTURE = (
    "bridges fenced freed memory during a CUDA graph capture that it could not see, and so broke "
    "that capture. Capture with bridges.capture(), or put numba.cuda.defer_cleanup() around it."
)


class Engine(LiveBlocks):
    """Every public method takes the lock itself.

    The wait for a batch of held blocks is made outside the lock. A source, and the wait for a
    region just taken from it, can keep the lock while the GPU works. A free never waits for it.
    """

    def __init__(self, device: int, allocations: dict[int, Block], pool: Any = None) -> None:
        LiveBlocks.__init__(self, device, allocations, pool)
        self.granularity = 1  # That of the source that new blocks come from.
        self.held = HeldRegions(self.index, self._to_drop)  # The lock guards it.
        self.watched = Watched()

    # Handing blocks out.

    def smallest_for(self, nbytes: int) -> int:
        """The size of the smallest region that may serve a request."""
        return nbytes + -nbytes % self.granularity

    def largest_for(self, nbytes: int) -> int:
        """The size of the largest. A small request may have up to an eighth to spare."""
        least = self.smallest_for(nbytes)
        spare = least >> 3 if least < self.held.batch_bytes else 0
        return least + spare - spare % self.granularity

    def reuse(self, nbytes: int, library: str) -> Block | None:
        """A block in a ready region of a size that may serve it, if there is one."""
        if self.is_locked_here():
            return None
        least, most = self.smallest_for(nbytes), self.largest_for(nbytes)
        block = None
        # This is `locked`, written out because it is the hot path.
        try:
            self._lock.acquire()
            region = self.held.ready.pop(least, most)
            if region is not None:
                block = self._new_block(region, nbytes, library)
                self._list(block)
            self._lock.release()
        except BaseException as error:
            self._abandon(error)
            raise
        finally:
            self._settle()
        if block is not None:
            self._announce(block)
        return block

    def take(
        self, supplier: Supplier, nbytes: int, size: int, library: str, stream: Stream | None
    ) -> Block:
        """A block of `nbytes` in a new region of `size`. `supplier` is called under the lock."""
        block = self.unlisted(Block.__new__(Block), 0, nbytes, library)
        try:
            self.at_work(self._take, block, supplier, size, stream)
        except BaseException:
            block._drop()
            raise
        self._announce(block)
        return block

    def try_out(self, supplier: Supplier, nbytes: int) -> None:
        """Raise MemoryError unless `supplier` has room for `nbytes`."""
        self.at_work(self._try_out, supplier, nbytes)

    def give_unused(self, region: Region) -> None:
        """Give back a region that has had no block, and so needs no fence."""
        try:
            region.source.give(region)
            region.handle = None
        except (DriverError, MemoryError):  # It was not freed, so it is held for another try.
            block = self._new_block(region, region.nbytes, "")
            block.ptr = 0
            self.free(block)

    def reclaim(self, nbytes: int, library: str, among: set[Region]) -> Block | None:
        """A block in one of these regions that was both allocated and freed in this period."""
        if self.is_locked_here():
            return None
        block: Block | None = self.locked(self._reclaim, nbytes, library, among)
        if block is not None:
            self._announce(block)
        return block

    def has_ready(self, least: int, most: int) -> bool:
        return self.locked(self._find_ready, least, most) is not None

    def is_unused(self) -> bool:
        return not (self.index.regions or self._queue)

    # Moving freed regions along.

    def configure(self, limit: int, safe: bool) -> None:
        self.locked(self.held.configure, limit, safe)
        if not self.held.is_empty():
            self.fence(self.held.advance)

    def make_room(self, nbytes: int, source: Source) -> None:
        """Called before a request that no ready region fits goes to `source`."""
        self.watched.count_some()
        # A source that joins neighbours can be kept from serving a large request by one small
        # region of ours, cut from the slab that it needs.
        large = source.caches and nbytes >= self.held.batch_bytes
        if self.held.can_move() or (large and not self.held.is_empty()):
            while self._wait(self.fence(self._make_room, nbytes, large, source.host_visible)):
                pass

    def drain(self, wait: bool = True) -> bool:
        """Give back all that no graph needs, after waiting for the GPU or else after a barrier.

        Returns whether any of it was borrowed.
        """
        at_first = self.held.owners_dropped
        self.watched.drop_all()
        # Dropping a borrowed array can in its turn free a block of ours, or another such array.
        for _ in range(_LONGEST_CHAIN):
            before = self.held.owners_dropped
            if not self.locked(self.held.is_empty):
                self._pass_all(wait)
                if self.held.kept.by_graph and self.fence(self._release_kept, wait):
                    self._pass_all(wait)
                self.fence(self._give_ready)
            if self.held.owners_dropped == before:
                break
        return self.held.owners_dropped != at_first

    def advance(self) -> None:
        """Do what frees would have done, had fences been allowed then. This never raises."""
        self.submit(self.unlisted(Block.__new__(Block), 0, 0, ""))

    def fence(self, work: Callable[..., Any], *args: Any) -> Any:
        """Return `work(gpu, *args)`, called under the lock; or None if fences are ruled out."""
        if self.frozen or self.is_locked_here():
            return None
        return self.at_work(self._if_fences_allowed, work, args)

    def at_work(self, work: Callable[..., Any], *args: Any) -> Any:
        """Like `locked`, but whoever begins a capture or a pause waits until `work` is done."""
        if self.is_locked_here():
            return work(*args)
        return self.locked(self._as_listed, work, args)

    # When CUDA goes away.

    def freeze(self) -> None:
        """Stop for good, at exit or in a forked child. No region is handed out or given back."""
        leak(self)
        self.frozen = True
        self.renew_lock()
        self.held.forget_all()

    def write_off(self) -> None:
        """The device is about to be reset. Forget what is held, and what lost sources supplied."""
        self.locked(self._write_off)

    # The rest runs under the lock.

    def _as_listed(self, work: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        engines.add(self)
        try:
            return work(*args)
        finally:
            self._leave_if_empty()

    def _find_ready(self, least: int, most: int) -> Region | None:
        return self.held.ready.find(least, most)

    def _leave_if_empty(self) -> None:
        if self.is_unused() and self.watched.is_empty():
            engines.discard(self)

    def _if_fences_allowed(self, work: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        try:
            gpu = gpus[self.device]
            with gpu.current():
                return work(gpu, *args) if captures.may_fence() else None
        except DriverError as error:
            if error.status != api.CAPTURE_UNSUPPORTED:
                raise
            warnings.warn(_HIT_A_CAPTURE, RuntimeWarning, stacklevel=1)
            return None

    def _add_region(self, region: Region) -> None:
        engines.add(self)
        self.index.add(region)

    def _hold(self, region: Region) -> None:
        self.held.waiting.add(region)

    def _after_changes(self) -> None:
        if self.held.has_full_batch() and not self.frozen:
            try:
                self._if_fences_allowed(self.held.advance, ())
            except Exception as error:  # The lock's holder may have nothing to do with these frees.
                self._repair_after(error)
                absorb(error)
            self._leave_if_empty()

    def _repair(self) -> None:
        LiveBlocks._repair(self)
        self.held.recount()
        # A region may have been on its way from one list to the next. It starts waiting again.
        in_a_list = {*self.held.regions(), *[block._region for block in self.blocks()]}
        for region in list(self.index.regions.values()):
            if region not in in_a_list:
                self.held.waiting.add(region)

    def _take(self, block: Block, supplier: Supplier, size: int, stream: Stream | None) -> None:
        self._fill(block, self._fetch(supplier, size, stream))
        self.submit((block,))  # By the queue, since this may be a finalizer inside another change.

    def _try_out(self, supplier: Supplier, nbytes: int) -> None:
        with gpus[self.device].current():
            self.give_unused(self._fetch(supplier, nbytes, None))

    def _fetch(self, supplier: Supplier, nbytes: int, stream: Stream | None) -> Region:
        gpu, paused = gpus[self.device], captures.paused()
        if stream is None or paused or self.held.safe:
            stream = gpu.stream
        with gpu.current(), BesideCapture() if paused else NOTHING:
            region = supplier(nbytes, stream)
            try:
                source = region.source
                if not source.located:
                    where = memory.locate(region.ptr)
                    source.host_visible = where is None or where.host_visible
                    source.located = True
                if stream is gpu.stream and source.caches:
                    self._wait_for_earlier_users(gpu, source.host_visible, paused)
            except BaseException:
                self.give_unused(region)
                raise
        return region

    def _wait_for_earlier_users(self, gpu: Gpu, host_visible: bool, paused: bool) -> None:
        """Make a region that was just taken on our own stream ready on every stream."""
        if host_visible in gpu.freed_unfenced and self.held.safe and captures.may_fence():
            fence = gpu.fence()
            (gpu.wait if host_visible else gpu.barrier)(fence)
            gpu.freed_unfenced.discard(host_visible)
            gpu.recycle(fence)
        if gpu.is_busy(gpu.stream.handle):
            on_host = paused or host_visible or captures.is_found_by_asking()
            gpu.catch_up(gpu.stream.handle, on_host=on_host)

    def _reclaim(self, nbytes: int, library: str, among: set[Region]) -> Block | None:
        waiting, period = self.held.waiting, captures.timeline.period
        for place in range(len(waiting.unfenced) - 1, -1, -1):
            region = waiting.unfenced[place]
            if region.nbytes == nbytes and region.born is period and region in among:
                block = self._new_block(waiting.pop_unfenced(place), nbytes, library)
                self._list(block)
                return block
        return None

    def _make_room(self, gpu: Gpu, nbytes: int, large: bool, host_visible: bool) -> Any:
        """Return a fence to wait for before trying again, or None when the room is made."""
        held = self.held
        if large and nbytes > held.limit:
            held.bar_all(gpu)  # The request's own free will take a barrier anyway.
        elif large:
            held.seal(gpu)
        held.pass_finished(gpu)
        if held.is_crowded(nbytes, host_visible):
            return held.waiting.batches[0].fence
        size = self.smallest_for(nbytes)
        if large and held.ready.find(size, size) is None:
            held.give_ready(False)
        held.shrink()
        return None

    def _seal_all(self, gpu: Gpu) -> Any:
        self.held.seal(gpu)
        return self.held.waiting.batches[-1].fence if self.held.waiting.batches else None

    def _release_kept(self, gpu: Gpu, wait: bool) -> bool:
        kept = self.held.kept
        if wait and self.held.safe:
            gpu.synchronize()
            graphs.let_end(list(kept.by_graph))
        kept.return_to(self.held.waiting, len(kept.by_graph))
        return True

    def _give_ready(self, gpu: Gpu) -> None:
        self.held.give_ready(True)

    def _write_off(self) -> None:
        gone = self.held.regions()
        self.held.forget_all()
        for block in self.blocks():
            region = block._region
            if region is not None and region.source.lost:
                gone.append(region)
                block._region = None  # The repair below takes it off the list.
        leak(gone)
        for region in gone:
            self.index.remove(region)
        self._repair()
        self._leave_if_empty()

    # These two wait for the GPU, and so must be called outside the lock.

    def _pass_all(self, wait: bool) -> None:
        if not wait:
            self.fence(self.held.bar_all)
        elif self._wait(self.fence(self._seal_all)):
            self.fence(self.held.pass_finished)

    def _wait(self, fence: Any) -> bool:
        if fence is None:
            return False
        gpu = gpus[self.device]
        with gpu.current(), BesideCapture():
            gpu.wait(fence)
        return True
