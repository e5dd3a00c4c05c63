"""One stream that we know of, and the fences that tell how far it has come."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from bridges._cuda import graphs
from bridges._cuda.context import Event, Gpu
from bridges._cuda.streams import LEGACY, PER_THREAD, id_of
from bridges._pool.captures import Capture

# This stands in for a handle. Only a wait for the whole device passes its fences.
EVERY_STREAM = -1

_SPINNING, _NAP, _PATIENCE, _LONGEST_REST = 0.0005, 0.0001, 1.0, 2.0  # Seconds.
_REST_AFTER_A_WAIT = 50  # A wait that was in vain is not repeated for this many times as long.


class Waits:
    """The waits that the host makes for one device."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        # Each wait for the whole device begins an era, and passes every fence of an earlier one.
        self.era = self.finished_era = 0
        self._resting_until = self._impatient_until = 0.0

    def for_all(self) -> None:
        self.era += 1
        era = self.era
        with self.gpu.working():
            self.gpu.wait_for_all()
        self.finished_era, self._impatient_until = max(era, self.finished_era), 0.0

    def briefly(self, is_done: Callable[[], bool], seconds: float, always_rest: bool) -> bool:
        """Wait up to `seconds` for `is_done`. After a wait in vain, only ask for a while."""
        with self.gpu.working():
            began = time.monotonic()
            done = poll(is_done, seconds * (began >= self._resting_until))
        now = time.monotonic()
        if began >= self._resting_until and (always_rest or not done):
            self._resting_until = now + min(_LONGEST_REST, _REST_AFTER_A_WAIT * (now - began))
        return done

    def patiently(self, is_done: Callable[[], bool]) -> bool:
        """This is like `briefly` for a whole second, and has a rest of its own."""
        began = time.monotonic()
        is_patient = began >= self._impatient_until
        with self.gpu.working():
            done = poll(is_done, _PATIENCE * is_patient)
        if is_patient and not done:
            self._impatient_until = began + _REST_AFTER_A_WAIT * _PATIENCE
        return done


def poll(is_done: Callable[[], bool], seconds: float) -> bool:
    began = time.monotonic()
    while not is_done():
        now = time.monotonic()
        if now >= began + seconds:
            return False
        if now > began + _SPINNING:
            time.sleep(_NAP)
    return True


class Fence:
    """Passes once `stream` has finished the work that was queued when this fence was handed out.

    Its event may be recorded at any later time, so many frees can share one event, and none of them
    has to call the driver. The methods that do call it need the device to be `working()`.
    """

    __slots__ = ("_era", "_has_passed", "event", "gpu", "stream")

    def __init__(self, stream: KnownStream) -> None:
        self.stream = stream
        self.gpu = stream.waits.gpu
        self.event: Event | None = None
        self._era = stream.waits.era
        self._has_passed = False

    def was_waited_for(self) -> bool:
        """Whether a wait for the whole device has come since."""
        return self._era < self.stream.waits.finished_era

    def is_known_to_have_passed(self) -> bool:
        return self._has_passed or self.was_waited_for()

    def has_passed(self) -> bool:
        if self.is_known_to_have_passed():
            return True
        with self.gpu.current():  # A kernel may use a block of another device.
            self._has_passed = self.record() and self.gpu.passed(self.event)
        return self._has_passed

    def record(self) -> bool:
        """Record the event, unless the stream may not be touched now. Returns whether it is."""
        if self.event is None and not self.was_waited_for() and self.stream.may_be_touched():
            with self.gpu.current():
                self.stream.record(self, False)
        return self.event is not None

    def wait(self) -> None:
        if not self.has_passed():
            if self.event is None:
                self.stream.waits.for_all()
            else:
                with self.gpu.current():
                    self.gpu.wait(self.event)
                self._has_passed = True

    def hold_back(self, handle: int) -> None:
        """Keep the later work of a stream behind this fence, on the GPU where that is legal."""
        if self.has_passed():
            return
        is_capturing = graphs.is_capturing(handle)  # A graph cannot wait for work outside it.
        if self.event is not None and not is_capturing:
            self.gpu.make_wait(handle, self.event)
        elif self.event is not None or not (is_capturing and handle == self.stream.handle):
            self.wait()

    def __del__(self) -> None:
        if getattr(self, "event", None) is not None:
            self.gpu.spare_events.append(self.event)


class KnownStream:
    """A stream that blocks were taken or used on. Inside each capture it counts as a new one.

    A stream may be destroyed at any time, and the driver does not check handles. So we touch one
    only while we keep its `owner`, or from a thread that is using it or has it current in CuPy.
    """

    def __init__(self, waits: Waits, handle: int, number: int = 0) -> None:
        self.waits = waits
        self.handle = handle
        self.number = number
        self.owner: Any = None
        self.capture: Capture | None = None
        self.threads: set[int] = set()  # Those in which it is CuPy's current stream.
        self.switched_at = 0  # When it last became that, or ceased to be.
        self.last: Fence | None = None  # The latest fence that was recorded.
        self._next: Fence | None = None

    def next_fence(self) -> Fence:
        """A fence behind all that is queued now. This makes no call to the driver."""
        fence = self._next
        if fence is None or fence._era != self.waits.era:
            fence = self._next = Fence(self)
        return fence

    def latest_fence(self) -> Fence | None:
        """A fence behind all the work that we can know of."""
        return self.next_fence() if self.is_kept() else self.last

    def is_kept(self) -> bool:
        """Whether we or some thread still have it, so that a new fence can yet be recorded."""
        return self.owner is not None or bool(self.threads)

    def may_be_touched(self) -> bool:
        if self.handle == LEGACY:
            return True
        if self.handle == PER_THREAD:  # That handle means another stream in each thread.
            return not graphs.is_capturing(PER_THREAD) and id_of(PER_THREAD) == self.number
        if self.owner is None and threading.get_ident() not in self.threads:
            return False
        return not graphs.is_capturing(self.handle)

    def record(self, fence: Fence, is_in_use_here: bool) -> None:
        """The caller knows that the stream may be touched."""
        if fence is self._next:
            self._next = None
        event = self.waits.gpu.record(self.handle)
        # If another thread has just begun a capture there, the event is in it and means nothing.
        if is_in_use_here or self.handle == LEGACY or not graphs.is_capturing(self.handle):
            fence.event, self.last = event, fence
