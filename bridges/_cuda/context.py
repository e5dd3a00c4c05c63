"""A device's primary context: making it current, and ordering the work in it."""

from __future__ import annotations

import ctypes
from contextlib import AbstractContextManager
from typing import Any

from bridges._cuda import api
from bridges._cuda.api import call
from bridges._cuda.streams import LEGACY, PER_THREAD, Stream
from bridges.errors import DriverError

Event = Any
_NO_TIMING, _BLOCKING, _NON_BLOCKING = 2, 0, 1
_MARGIN = 8 << 20


class _Nothing:
    """Like `nullcontext`, but compiled with this module, so that no signal handler runs in it."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


NOTHING = _Nothing()


class Gpu:
    """One device. Most methods need its context current, as `current` and `working` make it."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.context = call("cuDevicePrimaryCtxRetain", device)
        self._handle = int(self.context)
        self.total_bytes = api.card_bytes(device)
        self.spare_events: list[Event] = []
        self.uses_drivers_pool = False
        self.relaxed_mode = api.cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self.working():
            # Finished blocks are taken and given back on this stream, which runs nothing else.
            self.stream = self.new_stream()
            # An event on this blocking stream follows the default stream's own work. One on the
            # default stream itself would make every blocking stream wait for every other, and
            # would break a capture on any of them.
            self._beside_legacy = call("cuStreamCreate", _BLOCKING)
            # This byte keeps a page mapped, which makes `wait_for_all` ten times as quick.
            api.cu.cuMemAlloc(1)

    def current(self) -> AbstractContextManager[None]:
        return NOTHING if int(api.quick.cuCtxGetCurrent()[1] or 0) == self._handle else self

    def working(self) -> AbstractContextManager[None]:
        """Like `current`, and also lets this thread allocate, ask and wait beside any capture."""
        return _Working(self)

    def adopt_thread(self) -> None:
        """CUDA's runtime gives a thread its context as it allocates, and programs rely on that."""
        if not (self.device or int(api.quick.cuCtxGetCurrent()[1] or 0)):  # With none, it is on 0.
            api.cu.cuCtxSetCurrent(self.context)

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

    def record(self, stream: int) -> Event:
        """An event behind the work now on `stream`. Put it in `spare_events` when it is done with.

        For the default stream, that is its own work and not that of the blocking streams.
        """
        return self._record(self._beside_legacy if stream == LEGACY else stream)

    def passed(self, event: Event) -> bool:
        (status,) = api.cu.cuEventQuery(event)
        if status and status != api.NOT_READY:
            raise api.failure("cuEventQuery", status)
        return not status

    def wait(self, event: Event) -> None:
        call("cuEventSynchronize", event)

    def make_wait(self, stream: int, event: Event) -> None:
        call("cuStreamWaitEvent", stream, event, 0)

    def link(self, first: int, then: int) -> None:
        """Order later work on stream `then` behind all that stream `first` would wait for."""
        event = self._record(first)
        self.make_wait(then, event)
        self.spare_events.append(event)

    def join_blocking_streams(self) -> None:
        """Order the later work of every blocking stream behind the earlier work of them all."""
        self.spare_events.append(self._record(LEGACY))

    def is_busy(self, stream: int) -> bool:
        return bool(api.cu.cuStreamQuery(stream)[0])

    def is_blocking(self, stream: int) -> bool:
        """Whether it is ordered with the default stream. Asking breaks a capture of `stream`."""
        return stream <= PER_THREAD or not call("cuStreamGetFlags", stream) & _NON_BLOCKING

    def synchronize(self, stream: int) -> None:
        call("cuStreamSynchronize", stream)

    def wait_for_all(self) -> None:
        """Wait for every stream, as Numba does when it frees. Meanwhile no thread can launch.

        The calls that are meant for this, such as `cuCtxSynchronize`, break every capture.
        """
        try:
            call("cuMemFree", call("cuMemAlloc", 1))
        except MemoryError:
            call("cuMemFreeHost", call("cuMemHostAlloc", 1, 0))

    def outlast_own_stream(self) -> None:
        """Keep the calling thread, which Python has done with, until its per-thread stream is idle.

        If the driver's pool has been used on the default stream and a thread ends before that,
        `cuCtxSynchronize` never returns again (driver 580).
        """
        api.cu.cuThreadExchangeStreamCaptureMode(self.relaxed_mode)
        libc, address = ctypes.CDLL(None), ctypes.c_void_p
        # C makes these calls in reverse order.
        for name, handle in (
            (b"cuStreamSynchronize", PER_THREAD),
            (b"cuCtxSetCurrent", self._handle),
        ):
            function = address(int(call("cuGetProcAddress", name, 12000, 0)[0]))
            libc["__cxa_thread_atexit_impl"](function, address(handle), function)

    def free_bytes(self) -> int:
        return int(call("cuMemGetInfo")[0])

    def can_supply(self, nbytes: int) -> bool:
        """Near its end the card's figure is not exact, and some cards supply more than it says."""
        if self.free_bytes() >= nbytes + _MARGIN:
            return True
        try:
            call("cuMemFree", call("cuMemAlloc", nbytes))
        except MemoryError:
            return False
        return True

    def graph_bytes(self) -> int:
        """What is reserved for graphs that allocate their own memory."""
        reserved = api.cu.CUgraphMem_attribute.CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT
        return int(call("cuDeviceGetGraphMemAttribute", self.device, reserved))

    def allow_shared_memory(self, kernel: Any, nbytes: int) -> None:
        """If that is more than the card has, the launch will say so."""
        most = api.cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        api.cu.cuKernelSetAttribute(most, nbytes, kernel, self.device)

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

    def _record(self, stream: Any) -> Event:
        try:
            event = self.spare_events.pop()
        except IndexError:
            event = call("cuEventCreate", _NO_TIMING)
        call("cuEventRecord", event, stream)
        return event


class _Working:
    __slots__ = ("_current", "_gpu", "_mode")

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    # The answers are not checked, because a block may be on its way to the caller.
    def __enter__(self) -> None:
        self._current = self._gpu.current()
        self._current.__enter__()
        self._mode = api.quick.cuThreadExchangeStreamCaptureMode(self._gpu.relaxed_mode)[1]

    def __exit__(self, *_: object) -> None:
        if self._mode is not None:
            api.quick.cuThreadExchangeStreamCaptureMode(self._mode)
        self._current.__exit__(None, None, None)


class _Gpus(dict[int, Gpu]):
    def __missing__(self, device: int) -> Gpu:
        api.start()
        return self.setdefault(device, Gpu(device))


gpus = _Gpus()  # Looking a device up creates its context.


def device_of(stream: int) -> int:
    if stream > PER_THREAD and api.device_count > 1 and not api.cu.cuStreamIsCapturing(stream)[1]:
        context = call("cuStreamGetCtx", stream)
        for gpu in list(gpus.values()):
            if gpu.context == context:
                return gpu.device
    return api.current_device()
