"""What keeps freed blocks out of reuse on one device: CUDA graphs, and `defer_cleanup()`.

A graph goes on using the addresses that it captured, so a block that it may touch is kept until the
graph is gone. It keeps each block that is allocated on one of its streams or passed to a kernel
there. If we saw its capture begin, it also keeps what the capturing threads allocate or free
meanwhile. The graph of `bridges.capture()` also keeps each other block that was live then, unless
only Numba's kernels can reach that block.
"""

from __future__ import annotations

import bisect
import operator
import threading
from collections.abc import Callable
from typing import Any

from bridges._base import sites
from bridges._cuda import graphs
from bridges._cuda.graphs import GraphLife

_WEEDED_EVERY = 64
_ended_at = operator.attrgetter("ended_at")


class Keeper:
    """Keeps blocks until it is over. By itself, this class stands for one `defer_cleanup()`."""

    def __init__(self) -> None:
        self.has_ended = False

    def is_over(self) -> bool:
        return self.has_ended


class Capture(Keeper):
    """One capture, and then its graph. The times are on the clock of the device's streams."""

    def __init__(self, handle: int) -> None:
        Keeper.__init__(self)
        self.handle = handle
        self.life = GraphLife(handle)
        self.line = sites.users_line()
        self.threads: set[int] = set()  # Those that have worked on its streams.
        self.streams: dict[int, Any] = {}  # By handle, since a capture may fork onto several.
        self.began_at = self.ended_at = 0
        # The rest is for `bridges.capture()`.
        self.is_ours = False
        self.allocate: Callable[[int, str], Any] | None = None  # This replaces the pool, if set.
        self.thread = threading.get_ident()
        self.was_launched = False

    def is_over(self) -> bool:
        return self.life.over()


class Captures:
    """No lock is needed, since each change is one operation on a list or a dict."""

    def __init__(self) -> None:
        self.in_progress: list[Capture] = []  # Only those that we saw begin are here.
        self.pauses: list[Keeper] = []
        self._by_id: dict[int, Capture] = {}
        self._ours_ended: list[Capture] = []  # In the order in which they ended.
        self._count = 0

    def on(self, handle: int) -> Capture:
        """The capture that a stream is in. One that we have not met yet is adopted."""
        number = graphs.capture_id(handle)
        capture = self._by_id.get(number)
        if capture is None:
            self._count += 1
            if not self._count % _WEEDED_EVERY:
                self._weed()
            capture = self._by_id.setdefault(number, Capture(handle))
        capture.threads.add(threading.get_ident())
        return capture

    def end(self, capture: Capture, now: int) -> None:
        capture.has_ended, capture.ended_at = True, now
        if capture in self.in_progress:
            if capture.is_ours:
                self._ours_ended.append(capture)
            self.in_progress.remove(capture)

    def are_keeping(self) -> bool:
        return bool(self.in_progress or self.pauses)

    def of_thread(self, thread: int) -> list[Keeper]:
        """The captures in progress that keep what `thread` allocates and frees."""
        return [each for each in self.in_progress.copy() if thread in each.threads]

    def ours_since(self, born: int) -> list[Keeper]:
        """The graphs of ours that may touch a block which has been live since `born`."""
        found: list[Keeper] = [c for c in self.in_progress if c.is_ours and born < c.began_at]
        ended = self._ours_ended
        return found + ended[bisect.bisect_right(ended, born, key=_ended_at) :]

    def _weed(self) -> None:
        """Forget the graphs that are gone. This asks each one, so it is done only now and then."""
        for number, capture in list(self._by_id.items()):
            if capture.is_over():
                self._by_id.pop(number, None)
                for captures in (self._ours_ended, self.in_progress):
                    if capture in captures:
                        captures.remove(capture)
