"""Another library's memory, borrowed for a view. Its owner is kept until a fence has passed."""

from __future__ import annotations

from bridges._cuda import captures
from bridges._engine.engine import Engine
from bridges._engine.source import Region, Source
from bridges._leak import leak


class BorrowedSource(Source):
    """Stands for all that is borrowed of one kind of memory. Dropping the owner gives it back."""

    def __init__(self, engine: Engine, host_visible: bool) -> None:
        Source.__init__(self, engine.device, "borrowed", 1, False)
        self.engine = engine  # Where it waits once it is dropped. The policy may change this.
        self.host_visible = host_visible
        self.located = True
        self.reusable = False
        # Once CUDA is gone, dropping an owner would free an address that is no longer its own.
        self.never_dropped: list[object] = []
        leak(self.never_dropped)


class Borrowed:
    """Keeps `owner` alive, and after its own end until the GPU is done with that memory.

    `start` is the lowest address that the view reaches, and `end` is one past the highest.
    `kept_bytes` is the size of all that the owner keeps, which counts toward the hold limit.
    """

    __slots__ = ("_block", "_source", "end", "owner", "start")

    def __init__(
        self, source: BorrowedSource, owner: object, start: int, end: int, kept_bytes: int
    ) -> None:
        self.owner = owner
        self.start = start
        self.end = end
        self._source = source
        if captures.timeline.period.captures:
            captures.timeline.now()
        self._block = source.engine._new_block(Region(source, 0, kept_bytes), kept_bytes, "")

    @property
    def device(self) -> int:
        return self._source.device

    def __del__(self) -> None:
        try:
            block = self._block
        except AttributeError:  # It was interrupted before it got its block.
            return
        if block is None or block._region is None:
            return
        if self._source.engine.frozen or self._source.lost:
            self._source.never_dropped.append(self.owner)
        else:
            # The region gets the owner only now. Otherwise an owner that refers to its own view
            # could never be collected.
            block._region.handle = self.owner
            self._source.engine.free(block)
