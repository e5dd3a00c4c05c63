"""A source that wraps the pool's own, and puts guard bytes around each block."""

from __future__ import annotations

import dataclasses
import functools
from collections import deque
from collections.abc import Iterable

from bridges._base.leak import leak
from bridges._base.sites import NO_LINE, SiteFinder
from bridges._base.sizes import GIB
from bridges._base.weak import WeakSet
from bridges._checking import faults, patterns, scan
from bridges._checking.patterns import GUARD, UNSET, Span
from bridges._cuda.context import Gpu
from bridges._pool.block import Block, observers
from bridges._pool.device import DevicePool
from bridges._pool.source import Region, Source, Usage

_GUARD_BYTES = 512  # No source aligns its blocks on more than this.
_MOST_FREED = 1024

all_guards: WeakSet[Guards] = WeakSet()


@dataclasses.dataclass(eq=False)
class _Watched:
    """One block. `outer` is the region of the pool's own source, with the guards at its ends."""

    outer: Region
    nbytes: int
    made_at: str = NO_LINE
    freed_at: str = NO_LINE
    library: str = ""

    @property
    def ptr(self) -> int:
        return int(self.outer.ptr) + _GUARD_BYTES

    def whole(self) -> Span:
        return Span(self.outer.ptr, _with_guards(self.nbytes), UNSET)

    def guards(self) -> list[Span]:
        after = _with_guards(self.nbytes) - _GUARD_BYTES - self.nbytes
        return [
            Span(self.outer.ptr, _GUARD_BYTES, GUARD),
            Span(self.ptr + self.nbytes, after, GUARD),
        ]

    @functools.cached_property
    def table(self) -> bytes:
        return scan.table_of(self.guards())

    def __str__(self) -> str:
        return f"the {self.library} array of {self.nbytes:,} bytes from {self.made_at}"


def _with_guards(nbytes: int) -> int:
    return nbytes + -nbytes % _GUARD_BYTES + 2 * _GUARD_BYTES


class Guards(Source):
    """The device's lock guards this. Like any source with no cache, it waits for the GPU in a free.

    A freed block is filled and kept for a while. It is read once more before it goes back.
    """

    def __init__(self, pool: DevicePool) -> None:
        super().__init__(pool.device, "guards", caches=False)
        self.reusable = False
        self._pool, self._gpu = pool, pool.streams.gpu
        self._live: set[_Watched] = set()
        self._unfilled: set[_Watched] = set()  # After Ctrl-C, a later call finishes their frees.
        self._freed: deque[_Watched] = deque()
        self._outer_bytes = self._freed_bytes = 0
        self.starts: set[int] = set()  # Those of the outer regions, of live and of freed blocks.
        all_guards.add(self)

    def take(self, nbytes: int, on_legacy: bool) -> Region:
        watched = _Watched(self._pool.supply.take(_with_guards(nbytes), None), nbytes)
        source = watched.outer.source
        source.add_wrapped(watched.outer.size)
        self._outer_bytes += watched.outer.size
        self.starts.add(watched.outer.ptr)
        self.host_visible = source.host_visible
        try:
            patterns.fill(self._gpu, [watched.whole(), *watched.guards()])
        except BaseException:
            self._give_back(watched)
            raise
        self._live.add(watched)
        return Region(self, watched.ptr, nbytes, watched)

    def give(self, region: Region, on_legacy: bool) -> None:
        watched = region.handle
        if not (self.lost or self._pool.is_open):  # Its memory has outlived a reset.
            self._give_back(watched)
            return
        if self.lost or watched not in self._live:
            leak(watched)
            return
        self._unfilled.add(watched)
        card_bytes = self._pool.limit or self._pool.card_bytes
        is_on = self._pool.supply.wrapper is self
        self._keep_freed(min(GIB, card_bytes // 32) if is_on else 0)

    def trim(self) -> None:
        self._keep_freed(0)

    def usage(self) -> Usage:
        """Only the arrays themselves count as used."""
        return Usage(self._outer_bytes, self.taken_bytes)

    def close(self) -> None:
        """No block is read again. The pool has closed the sources of their memory by now."""
        self.lost = any([watched.outer.source.lost for watched in self._live])
        leak([self._live, self._unfilled, self._freed])
        self.starts, self._unfilled = set(), set()
        self._live, self._freed, self._freed_bytes = set(), deque(), 0

    def read_all(self) -> None:
        """Wait for the device, and note each fault in a block that is live or lately freed."""
        pool = self._pool
        if (self._live or self._freed) and not pool.frozen:
            pool.streams.waits.for_all()
            pool.call_held(lambda: self._read_guards(self._live, ""))
            pool.call_held(lambda: self._read_freed(self._freed))

    def read(self, region: Region, culprit: str) -> None:
        """The caller has waited for the work on it."""
        self._pool.call_held(lambda: self._read_guards(self._live & {region.handle}, culprit))

    def _read_guards(self, blocks: Iterable[_Watched], culprit: str) -> None:
        pairs = [(watched, guard) for watched in blocks for guard in watched.guards()]
        for place, ptr in patterns.changes(self._gpu, [guard for _, guard in pairs]).items():
            watched, guard = pairs[place]
            offset = ptr - watched.ptr
            side = "before the start" if offset < 0 else "past the end"
            writer = f"The kernel {culprit}" if culprit else "Something"
            faults.add(f"{writer} wrote {side} of {watched}, at byte {offset:,}.")
            patterns.fill(self._gpu, [guard])

    def _read_freed(self, blocks: Iterable[_Watched]) -> None:
        freed = list(blocks)
        for place, ptr in patterns.changes(self._gpu, [each.whole() for each in freed]).items():
            watched = freed[place]
            faults.add(
                f"Something wrote to {watched}, at byte {ptr - watched.ptr:,}, "
                f"after it was freed at {watched.freed_at}."
            )
            patterns.fill(self._gpu, [watched.whole()])

    def _fill_freed(self, watched: _Watched) -> None:
        try:
            self._pool.streams.waits.for_all()
            self._read_guards(self._live & {watched}, "")
            self._live.discard(watched)
            patterns.fill(self._gpu, [watched.whole()])
        except BaseException:
            self._unfilled.add(watched)
            raise
        self._freed.append(watched)
        self._freed_bytes += watched.outer.size

    def _keep_freed(self, most_bytes: int) -> None:
        while self._unfilled:
            self._fill_freed(self._unfilled.pop())
        while self._freed_bytes > most_bytes or len(self._freed) > _MOST_FREED:
            self._read_freed([self._freed[0]])
            watched = self._freed.popleft()
            self._freed_bytes -= watched.outer.size
            self._give_back(watched)

    def _give_back(self, watched: _Watched) -> None:
        watched.outer.source.add_wrapped(-watched.outer.size)
        self._outer_bytes -= watched.outer.size
        self.starts.discard(watched.outer.ptr)
        self._pool.held.give_unused(watched.outer, False)


class _Lines:
    """Notes where each guarded block was allocated and freed."""

    def __init__(self) -> None:
        self._finder = SiteFinder()

    def taken(self, block: Block) -> None:
        """An allocation is the first call after a free that may raise what the free has found."""
        if (watched := _watched_in(block)) is not None:
            watched.library, watched.made_at = block.library, self._finder.find()
            faults.raise_any()

    def freed(self, block: Block) -> None:
        if (watched := _watched_in(block)) is not None:
            watched.freed_at = self._finder.find()


def _watched_in(block: Block) -> _Watched | None:
    handle = block._region and block._region.handle
    return handle if isinstance(handle, _Watched) else None


_lines = _Lines()


class GuardsOfLaunch:
    """The guards of one launch's blocks. Those on other devices are read at their free.

    Make this before the launch, and `finish` it afterwards. The device must be `working()`.
    """

    def __init__(self, blocks: list[Block], gpu: Gpu, stream: int) -> None:
        self._regions = [
            region
            for region in {block._region for block in blocks}
            if region and type(region.handle) is _Watched and region.source.device == gpu.device
        ]
        self._scan = scan.Scan(gpu, stream, b"".join([it.handle.table for it in self._regions]))

    def finish(self, kernel: str) -> None:
        """Wait, and note each fault. What was there before is not the kernel's."""
        before, now = self._scan.finish()
        for place, region in enumerate(self._regions) if 1 in now else ():
            both = slice(2 * place, 2 * place + 2)
            if 1 in now[both] and isinstance(region.source, Guards):
                region.source.read(region, "" if 1 in before[both] else kernel)


def note_lines(is_on: bool) -> None:
    """Any observer slows every allocation, so ours is there only while checking is on."""
    if is_on != (_lines in observers):
        (observers.append if is_on else observers.remove)(_lines)
