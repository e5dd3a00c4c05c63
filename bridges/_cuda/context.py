"""A device's primary context: making it current, and ordering the work in it."""

from __future__ import annotations

import time
from contextlib import AbstractContextManager
from typing import Any

from bridges._cuda import api
from bridges._cuda.api import call
from bridges._cuda.streams import LEGACY, Stream
from bridges.errors import DriverError

Event = Any
_NO_TIMING, _NON_BLOCKING = 2, 1
_REACHING_AN_EVENT = 0.0002  # Seconds.


class _Nothing:
    """Like `nullcontext`, but compiled with this module, so that no signal handler runs in it."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


NOTHING = _Nothing()


class Gpu:
    """One device. Apart from `current`, every method needs its context to be current."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.context = call("cuDevicePrimaryCtxRetain", device)
        self.total_bytes = api.card_bytes(device)
        self._has_context_events = api.version() >= api.CONTEXT_EVENTS_SINCE
        self._spare_events: list[Event] = []
        # Whether device memory (False) or memory that the host can touch (True) has gone back to a
        # source without a fence, under `stream_safe=False`, since the last barrier made for that.
        self.freed_unfenced: set[bool] = set()
        with self.current():
            # Blocks are taken and given back on this stream, which runs nothing else. Whatever it
            # waits for is therefore what a block just taken must wait for.
            self.stream = self.new_stream()
            # An event on this blocking stream follows the default stream's own work. One on the
            # default stream itself would make every blocking stream wait for every other.
            self.beside_legacy = int(call("cuStreamCreate", 0))

    def current(self) -> AbstractContextManager[None]:
        return NOTHING if api.cu.cuCtxGetCurrent()[1] == self.context else self

    def __enter__(self) -> None:
        try:
            call("cuCtxPushCurrent", self.context)
        except BaseException:
            if self.current() is NOTHING:  # It was pushed, and then an interrupt came.
                self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        api.cu.cuCtxPopCurrent()

    def new_stream(self) -> Stream:
        return Stream(int(call("cuStreamCreate", _NON_BLOCKING)))

    def is_idle(self) -> bool:
        """Whether all work has finished. An older driver cannot say without waiting."""
        if not self._has_context_events:
            return not self.is_busy(LEGACY)
        fence = self.fence()
        try:
            return self._passes_soon(fence)
        finally:
            self.recycle(fence)

    def _passes_soon(self, fence: Event) -> bool:
        """Even behind no work, an event takes the GPU some microseconds to reach."""
        deadline = time.perf_counter() + _REACHING_AN_EVENT
        while not self.passed(fence):
            if time.perf_counter() > deadline:
                return False
        return True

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

    def is_busy(self, stream: int) -> bool:
        return bool(api.cu.cuStreamQuery(stream)[0])

    def catch_up(self, stream: int, *, on_host: bool) -> None:
        """Order everything after what is now on `stream`, by a barrier or by waiting here."""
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

    def wait_on_host(self, stream: int) -> None:
        """Wait for what is now on `stream`, in a way that breaks no capture on another."""
        event = self._event()
        call("cuEventRecord", event, self.beside_legacy if stream == LEGACY else stream)
        with BesideCapture():
            self.wait(event)
        self.recycle(event)

    def free_bytes(self) -> int:
        return int(call("cuMemGetInfo")[0])

    def graph_bytes(self) -> int:
        """What is reserved for graphs that allocate their own memory."""
        reserved = api.cu.CUgraphMem_attribute.CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT
        return int(call("cuDeviceGetGraphMemAttribute", self.device, reserved))

    def heap_bytes(self) -> int:
        return int(call("cuCtxGetLimit", api.cu.CUlimit.CU_LIMIT_MALLOC_HEAP_SIZE))

    def set_heap_size(self, nbytes: int) -> bool:
        """Size the heap of in-kernel malloc. False if it is in use, and so fixed."""
        heap = api.cu.CUlimit.CU_LIMIT_MALLOC_HEAP_SIZE
        try:
            if self.heap_bytes() != nbytes:
                call("cuCtxSetLimit", heap, nbytes)
        except DriverError as error:
            if error.status != api.INVALID_VALUE:
                raise
            return False
        return True

    def recycle(self, event: Event) -> None:
        self._spare_events.append(event)

    def _event(self) -> Event:
        try:
            return self._spare_events.pop()
        except IndexError:
            return call("cuEventCreate", _NO_TIMING)


class _Gpus(dict[int, Gpu]):
    def __missing__(self, device: int) -> Gpu:
        api.start()
        return self.setdefault(device, Gpu(device))


gpus = _Gpus()  # Looking a device up creates its context.


class BesideCapture:
    """Lets this thread allocate and wait without breaking a capture begun in a strict mode."""

    def __enter__(self) -> None:
        relaxed = api.cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._before = call("cuThreadExchangeStreamCaptureMode", relaxed)

    def __exit__(self, *_: object) -> None:
        # The answer is not checked, because a block may be on its way to the caller.
        api.cu.cuThreadExchangeStreamCaptureMode(self._before)
