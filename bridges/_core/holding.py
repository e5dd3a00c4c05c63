"""Freed chunks wait here until the GPU is done with them.

A chunk goes from `pending` into a `sealed` batch, behind one fence. Once that fence has passed it
is `idle`, ready for the next request of its size, or goes back to its pool. Past the limit we stop
waiting: a barrier orders all later work behind the fence, and the batch goes back at once.
"""

from __future__ import annotations

import bisect
import contextlib
import logging
import operator
import threading
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from bridges._core import captures
from bridges._core.block import Chunk
from bridges._core.driver import api, graph
from bridges._core.driver.context import Event, Gpu, gpus
from bridges._core.driver.graph import GraphLife
from bridges.errors import DriverError

BATCH_BLOCKS = 128
_BATCHES_IN_LIMIT = 8
# These bound the host memory that tiny chunks can take within the limit on bytes.
_MOST_BATCHES, _MOST_IDLE_SIZES, _MOST_IDLE_OF_A_SIZE = 512, 256, 512

_log = logging.getLogger("bridges")


class _Batch(NamedTuple):
    fence: Event
    chunks: list[Chunk]
    nbytes: int


class Holding:
    def __init__(
        self, device: int, give: Callable[[Chunk], None], live: Callable[[], Iterable[Chunk]]
    ) -> None:
        self.device = device
        self.live = live  # the chunks that will come here when they are freed
        self._give = give
        self.safe = True
        self.host_visible = False  # a barrier orders the device alone, so these need the fence
        self.frozen = False  # CUDA is gone: nothing more is fenced or given back
        self.limit = self.batch_bytes = 0
        self.most = BATCH_BLOCKS  # chunks in a batch
        self.tiny = 0  # smaller chunks are in no other's way, so they go back last
        # Anyone may append to `pending` and pop from a list in `idle`. All else needs `_lock`.
        self.pending: list[Chunk] = []
        self.pending_bytes = 0
        self.idle: dict[int, list[Chunk]] = defaultdict(list)
        self._idle_sizes: list[int] = []  # sorted; some may have run out
        self._sealed: deque[_Batch] = deque()
        self._sealed_bytes = 0
        self._pinned: dict[GraphLife, list[Chunk]] = {}
        self._lock = threading.RLock()
        self._busy = False  # the lock is re-entrant, and the collector can re-enter us

    def configure(self, limit: int, safe: bool) -> None:
        if self.safe and not safe:
            self.drain(wait=False)  # these were freed under the promise
        self.safe = safe
        self.limit = limit if safe else 0
        self.batch_bytes = self.limit // _BATCHES_IN_LIMIT
        if self.pending or self._sealed or self.idle:
            self.advance()

    def chunks(self) -> list[Chunk]:
        groups = [self.pending, *(batch.chunks for batch in tuple(self._sealed))]
        groups += [*self.idle.values(), *self._pinned.values()]
        return [chunk for group in groups for chunk in group[:]]

    def graph_bytes(self) -> int:
        """Held bytes that only the end of a graph will free."""
        return sum(c.nbytes for c in self.chunks() if any(not life.over() for life in c.graphs))

    def advance(self) -> None:
        """Fence what is pending. For finalizers: it never raises or waits for the lock."""
        try:
            # Again, if a chunk too large to hold was freed while we had the lock.
            while self._alone(self._advance, wait=False) and self.pending_bytes > self.limit:
                pass
        except Exception:
            _log.info("freed blocks stay held, because giving them back failed", exc_info=True)

    def poll(self) -> None:
        if self._sealed or self._pinned:
            self._alone(self._retire, wait=False)

    def near_fit(self, nbytes: int) -> Chunk | None:
        """An idle chunk at most an eighth larger. Large requests are the pool's to fit."""
        sizes, most = self._idle_sizes, nbytes + (nbytes >> 3 if nbytes < self.batch_bytes else 0)
        for index in range(bisect.bisect_left(sizes, nbytes), len(sizes)):
            if sizes[index] > most:
                break
            stack = self.idle.get(sizes[index])
            if stack:
                return stack.pop()
        return None

    def make_room(self, nbytes: int, *, merges: bool) -> None:
        """Called before a request that no idle chunk fits goes to the pool."""
        # A pool that `merges` neighbours can be kept from serving a large request by one small
        # chunk of ours, cut from the slab that it needs.
        large = merges and nbytes >= self.batch_bytes
        if (large and (self.pending or self.idle or self._sealed)) or self._crowded(nbytes):
            self._alone(lambda gpu: self._make_room(gpu, nbytes, large), wait=True)
        elif self._sealed or self._pinned:
            self.poll()

    def drain(self, *, wait: bool = True) -> None:
        """Give back all that no graph needs, after the GPU or a barrier. Not while paused."""
        if self.pending or self._sealed or self.idle or self._pinned:
            self._alone(lambda gpu: self._drain(gpu, wait), wait=True)

    def reclaim(self, nbytes: int, among: set[Chunk]) -> Chunk | None:
        """Take back a chunk that is still pending."""
        with self._lock:
            for chunk in self.pending[::-1]:
                if chunk.nbytes == nbytes and chunk in among and not self._busy:
                    self.pending_bytes -= nbytes
                    self.pending.remove(chunk)
                    return chunk
        return None

    def start_over(self, chunks: list[Chunk]) -> None:
        """Make chunks pending again."""
        nbytes = sum([chunk.nbytes for chunk in chunks])
        self.pending_bytes += nbytes
        self.pending += chunks

    def freeze(self) -> list[Chunk]:
        """Stop for good. The caller must keep the returned chunks from being collected."""
        self.frozen = True
        chunks = self.chunks()
        self.idle = defaultdict(list)
        return chunks

    def _crowded(self, nbytes: int) -> bool:
        """Whether an allocation should wait for the oldest batch, so that no free needs a barrier.

        A barrier halves the overlap between streams. Waiting costs none, as long as another batch
        keeps the GPU busy meanwhile.
        """
        waiting = self._sealed_bytes + self.pending_bytes + nbytes
        full = waiting > self.limit - 2 * self.batch_bytes or len(self._sealed) > _MOST_BATCHES - 2
        return full and len(self._sealed) > (0 if self.host_visible else 1)

    def _alone(self, work: Callable[[Gpu], None], *, wait: bool) -> bool:
        """Do `work` under the lock and in the device's context, if fences are allowed now."""
        if self.frozen:
            return False
        # The acquire is inside the try, and the release is the first call after it, so that a
        # KeyboardInterrupt cannot leave the lock taken.
        try:
            if not self._lock.acquire(wait) or self._busy:
                return False
            try:
                self._busy = True
                gpu = gpus[self.device]
                with gpu.current():
                    if not captures.may_fence():
                        return False
                    work(gpu)
                    return True
            except DriverError as error:
                if error.status != api.CAPTURE_UNSUPPORTED:
                    raise
                warnings.warn(_HIT_A_CAPTURE, RuntimeWarning, stacklevel=2)
                return False
            finally:
                self._busy = False
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:
                pass

    def _advance(self, gpu: Gpu) -> None:
        self._seal(gpu)
        self._pass_finished(gpu)
        while not self.host_visible and (
            self._sealed_bytes > self.limit or len(self._sealed) > _MOST_BATCHES
        ):
            self._pass_oldest(gpu, gpu.barrier)
        self._shrink()

    def _make_room(self, gpu: Gpu, nbytes: int, large: bool) -> None:
        if large and nbytes > self.limit:
            self._pass_all(gpu, wait=False)  # its own free will take a barrier anyway
        elif large:
            self._seal(gpu)
        while self._crowded(nbytes):
            self._pass_oldest(gpu, gpu.wait, keep=True)
        self._pass_finished(gpu)
        if large and not self.idle.get(nbytes):
            self._forget([size for size in self.idle if size >= self.tiny])
        self._shrink()

    def _drain(self, gpu: Gpu, wait: bool) -> None:
        self._pass_all(gpu, wait)
        if self._pinned:
            if wait and self.safe:
                gpu.synchronize()
                graph.let_end(list(self._pinned))
            self._unpin()
            self._pass_all(gpu, wait)
        self._forget(list(self.idle))

    def _pass_all(self, gpu: Gpu, wait: bool) -> None:
        self._seal(gpu)
        while self._sealed and (wait or not self.host_visible):
            self._pass_oldest(gpu, gpu.wait if wait else gpu.barrier)

    def _seal(self, gpu: Gpu) -> None:
        chunks, nbytes = self.pending[:], self.pending_bytes  # only those freed before the fence
        count = len(chunks)
        if not count:
            return
        batch = (_Batch(gpu.fence(), chunks, nbytes),) if self.safe else ()
        del self.pending[:count]
        self.pending_bytes -= nbytes
        if batch:
            self._sealed_bytes += nbytes
            self._sealed += batch
        else:
            self._dispose(chunks, keep=False)

    def _retire(self, gpu: Gpu) -> None:
        self._pass_finished(gpu)
        self._shrink()

    def _pass_finished(self, gpu: Gpu) -> None:
        while self._sealed and gpu.passed(self._sealed[0].fence):
            self._pass_oldest(gpu, None, keep=True)
        if self._pinned:
            self._unpin()

    def _pass_oldest(
        self, gpu: Gpu, get_past: Callable[[Event], None] | None, keep: bool = False
    ) -> None:
        batch = self._sealed[0]
        if get_past:
            get_past(batch.fence)
        del self._sealed[0]
        self._sealed_bytes -= batch.nbytes
        self._dispose(batch.chunks, keep)
        gpu.recycle(batch.fence)

    def _dispose(self, chunks: list[Chunk], keep: bool) -> None:
        if keep:  # a tight loop for the usual case, since every block passes through here
            idle, freed, chunks = self.idle, chunks, []
            for chunk in freed:
                if chunk.reusable and not chunk.graphs:
                    idle[chunk.nbytes].append(chunk)
                else:
                    chunks.append(chunk)
        try:
            while chunks:
                chunk = chunks.pop()
                if chunk.graphs:
                    chunk.graphs = tuple(life for life in chunk.graphs if not life.over())
                if chunk.graphs:
                    self._pinned.setdefault(chunk.graphs[0], []).append(chunk)
                else:
                    self._give(chunk)
        except BaseException:
            self.start_over(chunks)
            raise

    def _unpin(self) -> None:
        for life in [life for life in self._pinned if life.over()]:
            self.start_over(self._pinned.pop(life))

    def _shrink(self) -> None:
        """Keep the idle chunks within bounds. The sizes that came first go first."""
        idle = self.idle
        counts = list(map(len, idle.values()))  # no Python loop where nothing has to go
        room = self.limit - self._sealed_bytes - self.pending_bytes
        excess = sum(map(operator.mul, idle, counts)) - max(room, 0)
        if max(counts, default=0) > _MOST_IDLE_OF_A_SIZE:
            for size, stack in idle.items():
                while len(stack) > _MOST_IDLE_OF_A_SIZE:
                    excess -= size
                    self._give(stack.pop())
        for size in sorted(idle, key=self.tiny.__gt__) if excess > 0 else ():
            while idle[size] and excess > 0:
                excess -= size
                self._give(idle[size].pop())
        if not all(idle.values()):
            self._forget([size for size, stack in idle.items() if not stack])
        if len(idle) > _MOST_IDLE_SIZES:
            self._forget(list(idle)[:-_MOST_IDLE_SIZES])
        self._idle_sizes = sorted(idle)

    def _forget(self, sizes: list[int]) -> None:
        """Give back every idle chunk of these sizes."""
        idle = self.idle
        for size in sizes:
            while idle[size]:
                self._give(idle[size].pop())
            del idle[size]


_HIT_A_CAPTURE = (
    "bridges fenced freed memory during a CUDA graph capture that it could not see, and so broke "
    "that capture. Capture with bridges.capture(), or put numba.cuda.defer_cleanup() around it."
)

# Those with memory out. Being listed also keeps one from being collected with unfenced chunks.
holdings: set[Holding] = set()


@contextlib.contextmanager
def pause() -> Iterator[None]:
    """Hold all that is freed, and record no fence, in any thread. Nests."""
    token = object()
    try:
        captures.pauses.append(token)
        for holding in holdings.copy():
            with holding._lock:  # lets a fence that is under way finish
                pass
        yield
    finally:
        captures.pauses.remove(token)
        for holding in holdings.copy():
            if holding.pending and holding.pending_bytes >= holding.batch_bytes:
                holding.advance()
