"""The way of a freed region back to its source, or to its next block.

A freed region is *waiting*. Once enough are, one fence is recorded for the whole batch. When that
fence has passed, a region is *ready* for the next request of about its size, unless it is *kept* by
a graph. Past the hold limit we stop waiting: a barrier orders all later work behind the fence, and
the batch goes back to its source at once.
"""

from __future__ import annotations

import operator
from typing import Any

from bridges._cuda import captures
from bridges._cuda.context import Gpu
from bridges._engine.index import RegionIndex
from bridges._engine.ready import ReadyList
from bridges._engine.source import Region
from bridges._engine.waiting import Batch, FenceQueue, KeptByGraphs
from bridges.errors import DriverError

BATCH_BLOCKS = 128
_BATCHES_IN_LIMIT = 8
# These two bound the host memory that tiny regions can take within the limit on bytes.
_MOST_BATCHES = 512
MOST_READY = 8192
_GRAPHS_ASKED_AT_ONCE = 4

_timeline = captures.timeline
_is_host_visible = operator.attrgetter("source.host_visible")
_order_of_leaving = operator.attrgetter("apart", "ready_since")


class HeldRegions:
    """The engine's lock guards this. A method that takes a `gpu` needs fences to be allowed."""

    def __init__(self, index: RegionIndex, to_drop: list[object]) -> None:
        self._index = index
        self._to_drop = to_drop
        self.waiting = FenceQueue()
        self.ready = ReadyList()
        self.kept = KeptByGraphs()
        self.safe = True
        self.limit = 0
        self.batch_bytes = 0
        self.owners_dropped = 0  # How many borrowed regions have ever been given back.
        self._batch_blocks = BATCH_BLOCKS
        self._owes_fence = False  # Safety is off, but some waiting regions were freed before that.

    def configure(self, limit: int, safe: bool) -> None:
        self._owes_fence = (self._owes_fence or self.safe) and bool(self.waiting.unfenced)
        self.safe = safe
        self.limit = limit if safe else 0
        self.batch_bytes = self.limit // _BATCHES_IN_LIMIT

    def regions(self) -> list[Region]:
        regions: list[Region] = self.waiting.regions() + self.ready.regions()
        return regions + self.kept.regions()

    def is_empty(self) -> bool:
        return not (self.waiting.unfenced or self.ready.count or self.can_move())

    def can_move(self) -> bool:
        """Whether time alone may have made some region ready."""
        return bool(self.waiting.batches or self.kept.by_graph)

    def has_full_batch(self) -> bool:
        count = len(self.waiting.unfenced)
        return count >= self._batch_blocks or (
            count > 0 and self.waiting.unfenced_bytes >= self.batch_bytes
        )

    def is_crowded(self, nbytes: int, host_visible: bool) -> bool:
        """Whether an allocation should wait for the oldest batch, so that no free needs a barrier.

        A barrier halves the overlap between streams. Waiting costs none, as long as another batch
        keeps the GPU busy meanwhile. For memory that the host can touch, waiting is the only way.
        """
        batches = len(self.waiting.batches)
        total = self.waiting.fenced_bytes + self.waiting.unfenced_bytes + nbytes
        full = total > self.limit - 2 * self.batch_bytes or batches > _MOST_BATCHES - 2
        return full and batches > (0 if host_visible else 1)

    def advance(self, gpu: Gpu) -> None:
        """Fence what is waiting, and come back within the limit. This never waits for the GPU."""
        self.seal(gpu)
        self.pass_finished(gpu)
        if self._is_over_limit():
            for batch in list(self.waiting.batches):
                if self._is_over_limit():
                    self._bar(gpu, batch)
        self.shrink()

    def seal(self, gpu: Gpu) -> None:
        waiting = self.waiting
        if not waiting.unfenced:
            return
        if self.safe or self._owes_fence:
            waiting.seal(gpu.fence())
            self._owes_fence = False
        while waiting.unfenced:
            region = waiting.pop_unfenced(-1)
            gpu.freed_unfenced.add(region.source.host_visible)
            self._move_on(region, False)

    def pass_finished(self, gpu: Gpu) -> None:
        """Move on every batch whose fence has passed."""
        batches = self.waiting.batches
        while batches and gpu.passed(batches[0].fence):
            self._pass(batches[0])
            gpu.recycle(batches.popleft().fence)
        if self.kept.by_graph:
            self.kept.return_to(self.waiting, _GRAPHS_ASKED_AT_ONCE)

    def bar_all(self, gpu: Gpu) -> None:
        """Give back every waiting region that a barrier can make safe."""
        self.seal(gpu)
        for batch in list(self.waiting.batches):
            self._bar(gpu, batch)

    def shrink(self) -> None:
        """Keep the ready regions within the hold limit. The oldest go first, those apart last."""
        ready = self.ready
        room = max(0, self.limit - self.waiting.fenced_bytes - self.waiting.unfenced_bytes)
        if ready.nbytes > room or ready.count > MOST_READY:
            # The count is cut by more than it must be, so that the next batch does not sort again.
            most = MOST_READY - MOST_READY // 8
            for region in sorted(ready.regions(), key=_order_of_leaving):
                if ready.nbytes <= room and ready.count <= most:
                    break
                ready.remove(region)
                self._give(region)

    def give_ready(self, also_apart: bool) -> None:
        for region in self.ready.regions():
            if also_apart or not region.apart:
                self.ready.remove(region)
                self._give(region)

    def graph_bytes(self) -> int:
        """The held bytes that only the end of a graph will free."""
        nbytes = 0
        for region in self.waiting.regions() + self.kept.regions():
            if self._graph_that_needs(region) is not None:
                nbytes += region.size
        return nbytes

    def forget_all(self) -> None:
        self.waiting, self.ready, self.kept = FenceQueue(), ReadyList(), KeptByGraphs()

    def recount(self) -> None:
        self.waiting.recount()
        self.ready.recount()

    def _is_over_limit(self) -> bool:
        return self.waiting.fenced_bytes > self.limit or len(self.waiting.batches) > _MOST_BATCHES

    def _pass(self, batch: Batch) -> None:
        while batch.regions:
            self._move_on(self.waiting.pop_fenced(batch), True)

    def _bar(self, gpu: Gpu, batch: Batch) -> None:
        if batch.barred:
            return
        # Memory that the host can touch is sorted to the front, and stays.
        regions = batch.regions
        regions.sort(key=_is_host_visible, reverse=True)
        if regions and not _is_host_visible(regions[-1]):
            gpu.barrier(batch.fence)
        while regions and not _is_host_visible(regions[-1]):
            self._move_on(self.waiting.pop_fenced(batch), False)
        if batch.regions:
            batch.barred = True
        else:
            self.waiting.batches.remove(batch)
            gpu.recycle(batch.fence)

    def _move_on(self, region: Region, finished: bool) -> None:
        """The GPU has `finished` with the region, or else later work is ordered after its use."""
        graph = self._graph_that_needs(region)
        if graph is not None:
            self.kept.add(graph, region)
        elif finished and region.source.reusable:
            self.ready.add(region)
        else:
            self._give(region)

    def _graph_that_needs(self, region: Region) -> Any:
        return _timeline.graph_that_needs(region.born, region.died)

    def _give(self, region: Region) -> None:
        try:
            region.source.before_give(region)
            self._index.remove(region)
            region.source.give(region)
        except (DriverError, MemoryError):  # It was not freed, so it is held for another try.
            if region.key is None:
                self._index.add(region)
            self.waiting.add(region)
            raise
        if not region.ptr:  # It is borrowed, so its handle is an object of somebody else's.
            self._to_drop.append(region.handle)
            self.owners_dropped += 1
        region.handle = None
        if region.source.after_give is not None:
            region.source.after_give(region.source)
