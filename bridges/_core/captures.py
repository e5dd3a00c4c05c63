"""When not to fence: during a graph capture, which a fence would break, and on request."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from bridges._core.block import Block, Chunk, observers
from bridges._core.driver import graph
from bridges._core.streams import PER_THREAD, handle_of

pauses: list[object] = []  # one token for each pause in force, in any thread
active: list[Capture] = []
current_streams: dict[str, Callable[[], Any]] = {}  # of the libraries that have such a thing


class Capture:
    """A capture in progress, ours or another library's.

    Every block taken or freed while it lasts is pinned to its graph. The end is found by asking the
    stream, because a capture that fails is often not ended through the call that began it.
    """

    def __init__(self, stream: Any, *, ours: bool = False) -> None:
        self.stream = stream
        self.handle = handle_of(stream)
        self.life = graph.GraphLife(self.handle)
        self.ours = ours
        self.launched = False  # known for ours alone
        self.thread = threading.get_ident()
        self.supplier: Callable[[int, str], Block] | None = None  # for this thread, if not the pool
        # Chunks taken on the capturing stream. As in CuPy's own pool, that stream may have them
        # again once they are freed, so that a captured loop does not need memory for every pass.
        # Ours may fork, where that would be an early reuse.
        self.reusable: set[Chunk] | None = None if ours else set()
        active.append(self)
        observers.append(self)

    def goes_on(self) -> bool:
        try:
            handle = handle_of(self.stream)
        except RuntimeError:  # cuda.core has closed the stream
            handle = 0
        if handle == PER_THREAD and threading.get_ident() != self.thread:
            capturing = graph.is_capturing(0)
        else:
            capturing = handle != 0 and graph.is_capturing(handle)
        if not capturing:
            with contextlib.suppress(ValueError):  # another thread noticed first
                observers.remove(self)
            with contextlib.suppress(ValueError):
                active.remove(self)
        return capturing

    def taken(self, block: Block) -> None:
        if block._chunk is not None:
            self.freed(block, block._chunk)

    def freed(self, block: Block, chunk: Chunk) -> None:
        if self.goes_on():
            chunk.pin(self.life)


def in_progress() -> list[Capture]:
    return [capture for capture in active[:] if capture.goes_on()]


def paused() -> bool:
    return bool(pauses or (active and in_progress()))


def may_fence() -> bool:
    """Also looks for captures that nobody told us of. The device's context must be current."""
    if paused() or graph.is_capturing(0):
        return False
    for current_stream in tuple(current_streams.values()):
        handle = handle_of(current_stream())
        if handle > PER_THREAD and graph.is_capturing(handle):
            return False
    return True


def ours_here() -> Capture | None:
    """The innermost `capture()` that this thread is in."""
    thread = threading.get_ident()
    return next((c for c in reversed(in_progress()) if c.ours and c.thread == thread), None)
