"""A device's primary context: making it current, and ordering the work in it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from bridges._core.driver import api
from bridges._core.driver.api import call
from bridges._core.streams import PER_THREAD, Stream
from bridges.errors import DriverError

Event = Any
_NO_TIMING, _NON_BLOCKING = 2, 1
_ALREADY_CURRENT = contextlib.nullcontext()


class Gpu:
    """One device. Apart from `current`, every method needs its context to be current."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.context = call("cuDevicePrimaryCtxRetain", device)
        self.total_bytes = api.card_bytes(device)
        self._has_context_events = api.version() >= api.CONTEXT_EVENTS_SINCE
        self._spare_events: list[Event] = []
        with self.current():
            # Blocks are taken and given back on this stream, which runs nothing else. Whatever it
            # waits for is therefore what a block just taken must wait for.
            self.stream = Stream(int(call("cuStreamCreate", _NON_BLOCKING)))

    def current(self) -> contextlib.AbstractContextManager[None]:
        return _ALREADY_CURRENT if api.cu.cuCtxGetCurrent()[1] == self.context else self

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self.context)

    def __exit__(self, *_: object) -> None:
        api.cu.cuCtxPopCurrent()

    def fence(self) -> Event:
        """An event behind all work submitted so far, on every stream. It breaks any capture."""
        event = self._event()
        try:
            if self._has_context_events:
                call("cuCtxRecordEvent", self.context, event)
            else:
                self.synchronize()
                call("cuEventRecord", event, self.stream.handle)
        except BaseException:
            self.recycle(event)
            raise
        return event

    def passed(self, event: Event) -> bool:
        (status,) = api.cu.cuEventQuery(event)
        if status and status != api.NOT_READY:
            raise api.failure("cuEventQuery", status)
        return not status

    def wait(self, event: Event) -> None:
        call("cuEventSynchronize", event)

    def barrier(self, event: Event) -> None:
        """Order all later work, on every stream, behind `event`, without blocking the host."""
        if not self._has_context_events:
            self.wait(event)
            return
        call("cuCtxWaitEvent", self.context, event)
        # The context's wait binds a stream only when it next gets work, and a free is not work.
        call("cuStreamWaitEvent", self.stream.handle, event, 0)

    def catch_up(self, stream: int, *, on_host: bool) -> None:
        """Order everything after what is now on `stream`, by a barrier or by waiting here."""
        (status,) = api.cu.cuStreamQuery(stream)
        if not status:
            return
        if on_host:
            self.synchronize(stream)
            return
        event = self._event()
        call("cuEventRecord", event, stream)
        self.barrier(event)
        self.recycle(event)

    def link(self, first: int, then: int) -> None:
        """Order later work on stream `then` behind what is now on stream `first`."""
        event = self._event()
        call("cuEventRecord", event, first)
        call("cuStreamWaitEvent", then, event, 0)
        self.recycle(event)

    def synchronize(self, stream: int | None = None) -> None:
        if stream is None:
            call("cuCtxSynchronize")
        else:
            call("cuStreamSynchronize", stream)

    def is_blocking(self, stream: int) -> bool:
        """Whether `stream` is ordered with the legacy default stream of its own accord."""
        return stream <= PER_THREAD or not call("cuStreamGetFlags", stream) & _NON_BLOCKING

    def free_bytes(self) -> int:
        return int(call("cuMemGetInfo")[0])

    def set_heap_size(self, nbytes: int) -> bool:
        """Size the heap of in-kernel malloc. False if it is in use, and so fixed."""
        heap = api.cu.CUlimit.CU_LIMIT_MALLOC_HEAP_SIZE
        try:
            if call("cuCtxGetLimit", heap) != nbytes:
                call("cuCtxSetLimit", heap, nbytes)
        except DriverError as error:
            if error.status != api.INVALID_VALUE:
                raise
            return False
        return True

    def recycle(self, event: Event) -> None:
        self._spare_events.append(event)

    def _event(self) -> Event:
        spare = self._spare_events
        return spare.pop() if spare else call("cuEventCreate", _NO_TIMING)


class _Gpus(dict[int, Gpu]):
    def __missing__(self, device: int) -> Gpu:
        api.start()
        return self.setdefault(device, Gpu(device))


gpus = _Gpus()  # looking a device up creates its context


@contextlib.contextmanager
def beside_capture() -> Iterator[None]:
    """Let this thread allocate and wait without breaking a capture begun in a strict mode."""
    relaxed = api.cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        api.cu.cuThreadExchangeStreamCaptureMode(before)  # unchecked: a block may be on its way out
