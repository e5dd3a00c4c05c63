"""The streams that we know on one device, and which of them are current in CuPy."""

from __future__ import annotations

import _thread
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from bridges._base.interrupts import absorb
from bridges._cuda import api, graphs
from bridges._cuda.context import gpus
from bridges._cuda.streams import LEGACY, PER_THREAD, id_of
from bridges._pool.captures import Capture, Captures
from bridges._pool.fences import EVERY_STREAM, Fence, KnownStream, Waits, poll
from bridges._pool.library import registry

BRIEFLY = 0.01  # Seconds.
_MOST_REMEMBERED = 64

# Compiled code reaches these without looking a name up.
_this_thread, _other_threads, _is_capturing = (
    threading.get_ident,
    _thread._count,
    graphs.is_capturing,
)


class Streams:
    """No lock is needed: each change is one operation, and they come in an order that is safe.

    `clock` ticks whenever a thread changes its stream in CuPy, and when a capture begins or ends.
    """

    def __init__(self, device: int) -> None:
        self.gpu = gpus[device]
        self.waits = Waits(self.gpu)
        self.captures = Captures()
        self.legacy = KnownStream(self.waits, LEGACY)
        self.every = KnownStream(self.waits, EVERY_STREAM)
        self.clock = 0
        self.current: dict[int, _Current] = {}  # For each thread that is not on the default stream.
        # Each of these streams has not reached a fence that a guess gave up waiting for.
        self.overdue: dict[KnownStream, Fence] = {}
        self.has_unsafe_frees = False  # Some source may have memory that is still in use.
        self._active: dict[KnownStream, None] = {}  # Those that are current, or may be at work.
        self._weed_at = _MOST_REMEMBERED
        self._by_id: dict[int, KnownStream] = {}
        self._at_thread_end = threading.local()
        self._beginning: list[object] = []  # There is a token for each capture that is beginning.
        # The threads that are asking the default stream. An interrupt could leave a lock taken.
        self._asking: set[int] = set()

    def find(self, handle: int) -> KnownStream:
        """The stream that the calling thread is using by this handle."""
        if handle <= LEGACY:
            return self.legacy
        with self.gpu.current():
            if graphs.is_capturing(handle):
                return self._in_capture(handle)
            number = id_of(handle)
        if handle == PER_THREAD:
            self._thread_end().note_own_stream()
        stream = self._by_id.get(number)
        if stream is None:
            if len(self._by_id) >= _MOST_REMEMBERED:
                self._by_id = {each.number: each for each in self.active() if each.threads}
            stream = self._by_id.setdefault(number, KnownStream(self.waits, handle, number))
        return stream

    def fence_after_use(self, stream: KnownStream) -> Fence:
        """The calling thread has just used `stream`, which may be gone when the fence is needed."""
        fence = stream.next_fence()
        if stream is not self.legacy:
            with self.gpu.current():
                stream.record(fence, True)
            self._activate(stream)
        return fence

    def active(self) -> list[KnownStream]:
        return list(self._active)

    # CuPy's current streams.

    def follow(self, theirs: Any, handle: int, is_owner: Callable[[Any], bool]) -> KnownStream:
        """`theirs` is CuPy's current stream here. `is_owner` says if it keeps the stream alive."""
        before = self.current.get(_this_thread())
        if before is None:
            if handle <= LEGACY:
                return self.legacy
        elif before.theirs is theirs and before.stream.capture is None:
            if not _is_capturing(handle):
                return before.stream
        stream = self.find(handle)
        if stream.capture is None and is_owner(theirs):
            stream.owner = theirs
        if before is not None and before.stream is stream:
            before.theirs = theirs
        else:
            self._switch(_this_thread(), _Current(theirs, stream, is_owner))
        return stream

    def before_destroying(self, handle: int) -> None:
        """The stream may still be current in CuPy, but must not be touched when it stops being."""
        for thread, current in list(self.current.items()):
            if current.stream.handle == handle:
                self._switch(thread, None)

    def current_in(self, thread: int) -> KnownStream:
        current = self.current.get(thread)
        return self.legacy if current is None else current.stream

    def is_legacy_current(self) -> bool:
        """Whether some thread has the default stream current, as each has at its start."""
        return len(self.current) <= _other_threads()

    def note_new_thread(self) -> None:
        if self.current:
            self._stamp(self.legacy)

    def _switch(self, thread: int, after: _Current | None) -> None:
        before = self.current.get(thread)
        if after is None or after.stream is self.legacy:
            self._stamp(self.legacy)
            self.current.pop(thread, None)
        else:
            if before is None:
                self._stamp(self.legacy)
            after.stream.threads.add(thread)
            self._stamp(after.stream)
            self.current[thread] = after
            self._thread_end()
        if before is not None:
            self._leave(before.stream, thread)

    def _thread_end(self) -> Any:
        if not hasattr(self._at_thread_end, "token"):
            self._at_thread_end.token = _ThreadEnd(self)
        return self._at_thread_end.token

    def _leave(self, stream: KnownStream, thread: int) -> None:
        try:
            with self.gpu.current():
                if stream.capture is None:
                    stream.next_fence().record()
                elif not graphs.is_capturing(stream.handle):
                    self._end_capture(stream.capture)
                    outside = self.find(stream.handle)
                    stream.last = self.fence_after_use(outside)
                    self._stamp(outside)
        finally:
            self._stamp(stream)
            stream.threads.discard(thread)

    def _stamp(self, stream: KnownStream) -> None:
        self.clock += 1
        stream.switched_at = self.clock
        if stream is not self.legacy and stream.capture is None:
            self._activate(stream)

    def _activate(self, stream: KnownStream) -> None:
        if stream not in self._active and len(self._active) >= self._weed_at:
            with self.gpu.working():
                self._weed()
        self._active[stream] = None

    def _weed(self) -> None:
        for stream in self.active():
            last = stream.last
            if not stream.threads and (last is None or last.has_passed()):
                self._active.pop(stream, None)
                if stream.threads or stream.last is not last:  # Another thread has just used it.
                    self._active[stream] = None
        self._weed_at = max(_MOST_REMEMBERED, 2 * len(self._active))

    # Captures.

    @contextlib.contextmanager
    def beginning_capture(self) -> Iterator[None]:
        """Surround the call that begins a capture with this, and then call `begin_capture`."""
        token = object()
        try:
            self._beginning.append(token)
            if not poll(self._is_nobody_asking, 1.0):  # An interrupt has left one in there.
                self._asking.clear()
            with self.gpu.current():
                current = self.current_in(_this_thread())
                if current.capture is None and current is not self.legacy:
                    current.next_fence().record()  # This cannot be done once it is capturing.
            yield
        finally:
            with contextlib.suppress(ValueError):
                self._beginning.remove(token)

    def begin_capture(self, handle: int) -> Capture:
        self.end_capture_on(handle)  # The end of an earlier one there may have gone unseen.
        with self.gpu.current():
            capture = self.captures.on(handle)
        self.clock += 1
        capture.began_at = self.clock
        self.captures.in_progress.append(capture)
        self._look_again()
        return capture

    def end_capture_on(self, handle: int) -> None:
        for capture in self.captures.in_progress.copy():
            if capture.handle == handle and (
                handle != PER_THREAD or capture.thread == _this_thread()
            ):
                self._end_capture(capture)
                self._look_again()

    def _end_capture(self, capture: Capture) -> None:
        if not capture.has_ended:
            self.clock += 1
            self.captures.end(capture, self.clock)

    def _look_again(self) -> None:
        """This thread's current stream may have entered a capture, or left one."""
        current = self.current.get(_this_thread())
        if current is not None:
            self.follow(current.theirs, current.stream.handle, current.is_owner)

    def _in_capture(self, handle: int) -> KnownStream:
        capture = self.captures.on(handle)
        if handle not in capture.streams:
            stream = KnownStream(self.waits, handle)
            stream.capture = capture
            capture.streams.setdefault(handle, stream)
        found: KnownStream = capture.streams[handle]
        return found

    # Whether the device is at rest.

    def is_legacy_idle(self) -> bool:
        """This also covers every blocking stream. The device must be `working()`."""
        try:  # The question would break a capture that began on a blocking stream.
            self._asking.add(_this_thread())
            if self._beginning or graphs.is_capturing(LEGACY):
                return False
            return not self.gpu.is_busy(LEGACY)
        finally:
            self._asking.discard(_this_thread())

    def _is_nobody_asking(self) -> bool:
        return not self._asking

    def become_idle(self, search: bool, is_patient: bool = False) -> bool:
        """Whether every stream that we know is idle, or soon becomes so.

        Only then may we wait for the whole device of our own accord. With `search`, which takes
        milliseconds, the libraries are asked for the streams that we have not met. Where others
        could otherwise run out of memory, the caller `is_patient`.
        """
        libraries = list(registry.values())
        if self.captures.pauses or any([each.may_wait_for_peers() for each in libraries]):
            return False
        if not self._have_passed(self.active(), is_patient):
            return False
        if not search:
            return True
        unmet = []
        for library in libraries:
            for handle, owner in library.streams(self.gpu.device):
                unmet.append(KnownStream(self.waits, handle))
                unmet[-1].owner = owner
        if self._have_passed(unmet, is_patient):
            return True
        for stream in unmet:  # Next time, the one that is busy will be found without a search.
            if stream.last is not None and not stream.last.is_known_to_have_passed():
                self._activate(stream)
        return False

    def _have_passed(self, streams: list[KnownStream], is_patient: bool) -> bool:
        fences = [fence for stream in streams if (fence := stream.latest_fence())]

        def is_done() -> bool:
            return all([fence.has_passed() for fence in fences]) and self.is_legacy_idle()

        waits = self.waits
        return waits.patiently(is_done) if is_patient else waits.briefly(is_done, BRIEFLY, False)

    def lose(self) -> None:
        """CUDA is going away, so none of these streams and events may be touched again."""
        self.waits.finished_era = sys.maxsize
        self.current.clear()
        self.captures.in_progress.clear()


class _Current:
    """One thread's current stream, as CuPy's object and as ours."""

    __slots__ = ("is_owner", "stream", "theirs")

    def __init__(self, theirs: Any, stream: KnownStream, is_owner: Callable[[Any], bool]) -> None:
        self.theirs = theirs
        self.stream = stream
        self.is_owner = is_owner


class _ThreadEnd:
    """Dies with a thread, which then has no current stream any more."""

    def __init__(self, streams: Streams) -> None:
        self._streams, self._thread, self._process = streams, _this_thread(), os.getpid()
        self._may_outlast: bool | None = None  # It is None until the per-thread stream is used.

    def note_own_stream(self) -> None:
        """In a thread that C has started, this object dies after each call into Python."""
        if self._may_outlast is None:
            mine = [each for each in threading.enumerate() if each.ident == self._thread]
            self._may_outlast = any([not each.name.startswith("Dummy-") for each in mine])

    def __del__(self) -> None:
        try:
            # A fork ends every other thread in the child, where the driver must not be called.
            if self._process != os.getpid():
                return
            if self._thread in self._streams.current:
                self._streams._switch(self._thread, None)
            gpu = self._streams.gpu
            is_ending_here = self._thread == _this_thread() and not sys.is_finalizing()
            if self._may_outlast and gpu.uses_drivers_pool and is_ending_here:
                gpu.outlast_own_stream()
        except BaseException as error:
            absorb(error)


class _ByDevice(dict[int, Streams]):
    def __missing__(self, device: int) -> Streams:
        return self.setdefault(device, Streams(device))


streams_of = _ByDevice()  # Looking a device up creates its context.


def streams_here() -> Streams:
    return streams_of[api.current_device()]


def is_any_capturing() -> bool:
    """Whether a capture that we saw begin is in progress, on any device."""
    return any([streams.captures.in_progress for streams in list(streams_of.values())])


def our_capture_here() -> Capture | None:
    """The innermost `bridges.capture()` that this thread is in."""
    for streams in list(streams_of.values()):
        for capture in reversed(streams.captures.in_progress):
            if capture.is_ours and capture.thread == _this_thread():
                return capture
    return None
