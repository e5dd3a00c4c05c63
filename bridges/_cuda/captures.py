"""All that we know of CUDA graph captures: whether we may fence now, and which graph needs a block.

A fence breaks any capture in progress. And a graph goes on using the addresses that it captured, so
a block that it may touch must stay out of reuse until the graph is gone.

Time is cut into periods, and a new one begins whenever a capture begins or ends. A block notes the
period of its allocation and that of its free. Those two are enough to find its graphs later, so
neither a capture nor a free costs more when there are many blocks or many graphs.
"""

from __future__ import annotations

import bisect
import operator
import threading
from collections.abc import Callable
from typing import Any

from bridges._cuda import graphs
from bridges._cuda.graphs import GraphLife
from bridges._cuda.streams import DEFAULT, PER_THREAD, Stream, as_stream, handle_of
from bridges._guarded import Guarded

pauses: list[object] = []  # There is one token here for each pause in force, in any thread.
current_streams: dict[str, Callable[[], Any]] = {}  # For each library that has such a thing.

_last_period = operator.attrgetter("last_period")


class Capture:
    """A capture in progress. It is `ours` if `bridges.capture()` began it.

    The graph of ours keeps every block that is live during the capture. Another library's keeps the
    blocks that are allocated or freed during it, which is what that library's own pool would do.
    """

    def __init__(self, stream: Any, ours: bool, allocate: Callable[[int, str], Any] | None) -> None:
        self.stream = stream
        self.handle = handle_of(stream)
        self.life = GraphLife(self.handle)
        self.ours = ours
        self.allocate = allocate  # If set, this thread's blocks come from it and not from the pool.
        self.thread = threading.get_ident()
        self.ended = False
        self.launched = False  # This is known only for ours.
        self.last_period = 0
        # What was taken on the capturing stream. As in that library's own pool, the stream may have
        # it again once it is freed, so that a captured loop does not need memory for every pass.
        self.taken: set[Any] = set()
        self.order = graphs.CaptureOrder(self.handle)

    def goes_on(self) -> bool:
        """The stream is asked, because a capture that fails is often never ended by its owner."""
        try:
            handle = handle_of(self.stream)
        except RuntimeError:  # The library has closed the stream.
            return False
        if handle == PER_THREAD and threading.get_ident() != self.thread:
            return graphs.is_capturing(0)
        return handle != 0 and graphs.is_capturing(handle)


class Period:
    """A stretch of time in which the same captures are in progress."""

    __slots__ = ("captures", "number")

    def __init__(self, number: int, captures: tuple[Capture, ...]) -> None:
        self.number = number
        self.captures = captures


class Timeline(Guarded):
    """The lock guards both fields. Each is replaced as a whole, so anyone may read it."""

    def __init__(self) -> None:
        Guarded.__init__(self)
        self.period = Period(0, ())
        self._ours_ended: tuple[Capture, ...] = ()  # In the order in which they ended.

    def now(self) -> Period:
        """The present period, after noting the captures that have ended."""
        for capture in self.period.captures:
            if capture.ended or not capture.goes_on():
                capture.ended = True
                self.submit(capture)
        return self.period

    def graph_that_needs(self, born: Period, died: Period) -> GraphLife | None:
        """A graph that can still run, and may touch a block that lived from `born` to `died`."""
        if born is died and not born.captures:
            return None
        for capture in (*born.captures, *died.captures):
            if not capture.life.over():
                return capture.life
        ended = self._ours_ended
        for index in range(bisect.bisect_left(ended, died.number, key=_last_period), 0, -1):
            capture = ended[index - 1]
            if capture.last_period < born.number:
                break
            if not capture.life.over():
                return capture.life
        return None

    def _apply(self, change: Any) -> None:
        capture, period = change, self.period
        others = tuple([other for other in period.captures if other is not capture])
        if not capture.ended:
            self.period = Period(period.number + 1, (*others, capture))
        elif capture in period.captures:
            capture.last_period = period.number
            if capture.ours:
                self._ours_ended = (*self._still_needed(), capture)
            self.period = Period(period.number + 1, others)
            self._to_drop.append((capture.stream, capture.taken, capture.order))
            capture.stream, capture.taken, capture.order = None, set(), graphs.CaptureOrder(0)

    def _still_needed(self) -> tuple[Capture, ...]:
        """Graphs that are gone are weeded out only now and then, since that asks each of them."""
        ended = self._ours_ended
        if len(ended) % 64:
            return ended
        return tuple([capture for capture in ended if not capture.life.over()])


timeline = Timeline()


def begin(
    stream: Any, *, ours: bool = False, allocate: Callable[[int, str], Any] | None = None
) -> Capture:
    """Note the capture that has just begun on `stream`."""
    capture = Capture(stream, ours, allocate)
    timeline.locked(timeline.submit, capture)
    return capture


def forget_all() -> None:
    """CUDA is going away, so no stream may be asked any more."""
    timeline.renew_lock()
    timeline.period = Period(timeline.period.number + 1, ())


def in_progress() -> bool:
    """Whether a capture that we were told of is in progress, in any thread."""
    return bool(timeline.now().captures)


def paused() -> bool:
    """Whether fences are ruled out by a known capture, or by `defer_cleanup()`."""
    return bool(pauses or timeline.now().captures)


def may_fence() -> bool:
    """This also looks for captures that nobody told us of. The device's context must be current."""
    return not (paused() or is_found_by_asking())


def is_found_by_asking() -> bool:
    """Whether a blocking stream, or a library's current stream, is capturing."""
    if graphs.is_capturing(0):
        return True
    for current_stream in tuple(current_streams.values()):
        handle = handle_of(current_stream())
        if handle > PER_THREAD and graphs.is_capturing(handle):
            return True
    return False


def ours_here() -> Capture | None:
    """The innermost `bridges.capture()` that this thread is in."""
    for capture in reversed(timeline.now().captures):
        if capture.ours and capture.thread == threading.get_ident():
            return capture
    return None


def theirs_on(stream: Stream) -> Capture | None:
    """Another library's capture on `stream`."""
    for capture in timeline.now().captures:
        if not capture.ours and capture.handle == stream.handle:
            return capture
    return None


def current_stream(library: str) -> Stream:
    """The stream that `library` works on in this thread."""
    current = current_streams.get(library)
    return as_stream(current()) if current else DEFAULT
