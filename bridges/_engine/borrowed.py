"""Another library's memory, borrowed for a view or a kernel, and kept until a fence has passed."""

from __future__ import annotations

from typing import Any

from bridges._cuda import captures
from bridges._engine.engine import Engine, engines
from bridges._engine.source import Region, Source
from bridges._leak import leak

_timeline = captures.timeline


class BorrowedSource(Source):
    """Stands for all that is borrowed of one kind of memory. Dropping a buffer gives it back."""

    def __init__(self, engine: Engine, host_visible: bool) -> None:
        Source.__init__(self, engine.device, "borrowed", 1, False)
        # The policy may change these two.
        self.engine = engine  # Where it waits once it is dropped.
        self.may_count = False  # Whether allocations come by, and so `Watched` gets to count.
        self.host_visible = host_visible
        self.located = True
        self.reusable = False
        # Once CUDA is gone, dropping a buffer would free an address that is no longer its own.
        self.never_dropped: list[object] = []
        leak(self.never_dropped)


class Borrowed:
    """Keeps `buffer` alive after its own end, until the GPU is done with that memory.

    `buffer` owns `nbytes` from the address `base`. `array` is the object through which the program
    holds it, and may be the buffer itself. While the program holds that, nothing waits for a fence.
    With None for `array`, the wait begins at this object's end; with None for `buffer`, there is no
    wait. A view also sets `viewed` to what it was made from, and the addresses that it reaches.
    """

    __slots__ = ("_block", "_source", "array", "base", "buffer", "end", "start", "viewed")

    def __init__(
        self, source: BorrowedSource, array: object, buffer: object, base: int, nbytes: int
    ) -> None:
        self.array = array
        self.buffer = buffer
        self.base = self.start = base
        self.end = base + nbytes
        self.viewed: Any = None
        self._source = source
        if _timeline.period.captures:
            _timeline.now()
        self._block = source.engine._new_block(Region(source, 0, nbytes), nbytes, "")

    @property
    def device(self) -> int:
        return self._source.device

    def __del__(self) -> None:
        try:
            block = self._block
        except AttributeError:  # It was interrupted before it got its block.
            return
        if block is None or block._region is None or self.buffer is None:
            return
        engine = self._source.engine
        if engine.frozen or self._source.lost:
            self._source.never_dropped.append(self.buffer)
        elif self._may_watch(engine):
            self._watch(engine)
        else:
            # The region gets the buffer only now. Otherwise a buffer that refers to its own view
            # could never be collected.
            block._region.handle = self.buffer
            engine.free(block)

    def _may_watch(self, engine: Engine) -> bool:
        if self.array is None or not engine.held.safe:
            return False
        if self.array is self.buffer and not self._source.may_count:
            return False
        # A graph may need memory that was borrowed during its capture, and only a free finds that.
        region = self._block._region
        return region is not None and region.born is _timeline.period and not region.born.captures

    def _watch(self, engine: Engine) -> None:
        key = id(self.array), self.base
        if not engine.watched.has(key):
            entry = Borrowed(self._source, None, self.buffer, self.base, self._block.nbytes)
            engines.add(engine)
            engine.watched.add(key, self.array, entry)
            del entry
        self.viewed = self.array = self.buffer = None  # We may have been the last to hold it.
        engine.watched.count(key)
