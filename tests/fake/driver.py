"""The `cu*` functions, with the arguments and results that cuda.bindings has."""

import functools
import itertools
import os
import tempfile
import threading
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

from tests.fake.graph_calls import GraphCalls
from tests.fake.hardware import (
    CAPTURE_UNSUPPORTED,
    CARD_BYTES,
    INVALID_CONTEXT,
    INVALID_HANDLE,
    INVALID_VALUE,
    NO_DEVICE,
    NOT_INITIALIZED,
    NOT_READY,
    Cache,
    Refusal,
    Space,
    Work,
)
from tests.fake.memory_calls import MemoryCalls


class Driver(MemoryCalls, GraphCalls):
    def __init__(self):
        self.cards = [Space(CARD_BYTES), Space(CARD_BYTES)]
        self.host = Space(CARD_BYTES)
        self.managed = set()
        self.pools = [self._new_pool(device) for device in range(2)]
        self.pool_blocks = {}
        self.current_pools = [1, 2]  # A test may set the handle of a pool from `new_pool`.
        self.thresholds = Counter()
        self.peers = defaultdict(set)  # pool -> the devices that were given access to it
        self.unexportable = set()
        self.contexts = set()
        self.neighbours = {}  # The bytes of GPU 0 that each other process has, by its id.
        self.own_pid = None  # What NVML calls this process, if not by its real id.
        self.version = 13000
        self.calls = Counter()
        self.misuses = []  # what the real driver would crash on, or silently get wrong
        self.failure = None  # called with each function's name; returns a status to fail with
        self.work = []
        self.host_waits = 0
        self.captures = {}  # stream -> graph
        self.lock = threading.RLock()
        self._streams = {}  # handle -> (device, flags)
        self._behind = defaultdict(set)  # (device, stream) -> work that it waits for
        self._freed_behind = {}
        self._events = {}
        self._graphs = {}
        self._last_nodes = {}  # capturing stream -> the nodes that its next work follows
        self._captured_events = {}
        self._handles = itertools.count(1 << 20, 64)
        self._thread = threading.local()
        self._started_by = None

    # What tests call.

    def run(self, ptr, nbytes, stream=0):
        """Queue a kernel that touches this memory until `finish`, or capture one."""
        if int(stream) in self.captures:
            return self.capture_node(int(stream))
        owners = (device for device, card in enumerate(self.cards) if card.around(ptr))
        work = Work(next(owners, self.device()), int(stream), ptr, nbytes)
        self.work = [*(w for w in self.work if not w.done), work]
        return work

    def finish(self, works=None):
        for work in self.work if works is None else works:
            work.done = True

    def races(self, ptr, nbytes, on_host=False):
        """The work that could still touch this memory under a new user on any stream."""
        return [
            w
            for w in self.work
            if not w.done
            and (on_host or not w.barred)
            and w.ptr < ptr + nbytes
            and ptr < w.ptr + w.nbytes
        ]

    def device(self, default=0):
        stack = self._stack()
        return stack[-1] if stack else default

    def select(self, device):
        self.contexts.add(device)
        self._stack()[-1:] = [device]

    def new_stream(self, non_blocking=False):
        handle = next(self._handles)
        self._streams[handle] = self.device(), int(non_blocking)
        return handle

    def on_stream(self, stream):
        device, stream = self.device(), int(stream) or 1
        direct = {w for w in self.work if w.device == device and (w.stream or 1) == stream}
        if stream == 1:
            direct |= {w for w in self.work if w.device == device and self._blocks(w.stream)}
        elif self._blocks(stream):
            direct |= {w for w in self.work if w.device == device and w.stream <= 1}
        return {w for w in direct | self._behind[device, stream] if not w.done}

    def wait_for(self, stream, works):
        self._behind[self.device(), int(stream) or 1] = self.on_stream(stream) | works

    def allocate(self, nbytes):
        self.cuInit(0)
        with self.lock:
            self.contexts.add(self.device())
            return self.cards[self.device()].allocate(nbytes)

    def free(self, ptr, _nbytes=None):
        self.finish()  # as cuMemFree waits for the device
        self.managed.discard(ptr)
        if os.getpid() != self._started_by:
            os.write(2, b"a forked child freed its parent's memory\n")
        with self.lock:
            if not any(space.free(ptr) for space in (*self.cards, self.host)):
                self.misuses.append(f"freed {ptr:#x}, which is not allocated")

    def new_pool(self):
        """Another stream-ordered pool on device 0, as cuMemPoolCreate would make."""
        self.pools.append(self._new_pool(0))
        return len(self.pools)

    def device_files(self):
        return Path(__file__).parent / "dev"

    def bind(self, cu):
        self.cu = cu
        for name in dir(self):
            if name.startswith("cu") and name != "cu":
                setattr(cu, name, self._as_binding(name, getattr(self, name)))

    def _as_binding(self, name, function):
        @functools.wraps(function)
        def call(*args):
            self.calls[name] += 1
            status = self.failure and self.failure(name)
            try:
                if not status:
                    with self.lock:
                        result = function(*args)
                    results = (
                        result if type(result) is tuple else () if result is None else (result,)
                    )
                    return self.cu.CUresult(0), *results
            except MemoryError:
                status = 2
            except Refusal as refusal:
                status = refusal.args[0]
            return (self.cu.CUresult(status), None)[: 1 if name in _NO_RESULT else 2]

        return call

    def _stack(self):
        return vars(self._thread).setdefault("stack", [])

    def _current(self):
        if not self._stack():
            raise Refusal(INVALID_CONTEXT)
        return self.device()

    def _blocks(self, stream):
        return not self._streams.get(stream, (0, 0))[1]

    def _new_pool(self, device):
        return Cache(self.cards[device].allocate, self.free)

    def _wait_on_host(self, works):
        self.host_waits += any(not work.done for work in works)
        self.finish(works)

    def _break_captures(self):
        for graph in self.captures.values():
            self._graphs[graph]["broken"] = True
        if self.captures:
            raise Refusal(CAPTURE_UNSUPPORTED)

    # Devices and contexts.

    def cuInit(self, flags):
        if self._started_by not in (None, os.getpid()):
            raise Refusal(NOT_INITIALIZED)
        if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "2"):
            raise Refusal(NO_DEVICE)
        if self._started_by is None:
            self._started_by = os.getpid()
            # The real driver keeps a file of this name open. Ours stays open after it is deleted.
            _, path = tempfile.mkstemp(prefix="nvidia-uvm")
            os.unlink(path)

    def cuDeviceCanAccessPeer(self, device, peer):
        return 1

    def cuDriverGetVersion(self):
        return self.version

    def cuDeviceGetCount(self):
        if self._started_by != os.getpid():
            raise Refusal(NOT_INITIALIZED)
        return len(self.cards)

    def cuDeviceGetName(self, length, device):
        return b"Fake GPU\0"

    def cuDeviceGetUuid(self, device):
        return SimpleNamespace(bytes=bytes([device]) * 16)

    def cuDeviceGetGraphMemAttribute(self, device, attribute):
        return 0

    def cuCtxGetLimit(self, limit):
        return 0

    def cuDeviceTotalMem(self, device):
        return CARD_BYTES

    def cuDeviceGetAttribute(self, attribute, device):
        return 1

    def cuDevicePrimaryCtxRetain(self, device):
        self.contexts.add(device)
        return self.cu.CUcontext(device + 1)

    def cuDevicePrimaryCtxRelease(self, device):
        pass

    def cuDevicePrimaryCtxGetState(self, device):
        return 0, int(device in self.contexts)

    def cuDevicePrimaryCtxReset(self, device):
        self.finish()
        self.contexts.discard(device)
        pool = self.pools[device]
        survives = {*self.pool_blocks, *itertools.chain(*pool.idle.values())}
        for ptr in self.cards[device].taken.keys() - survives:
            self.cards[device].free(ptr)
        self._events = {e: state for e, state in self._events.items() if state[0] != device}

    def cuCtxGetCurrent(self):
        return self.cu.CUcontext(self.device(-1) + 1)

    def cuCtxGetDevice(self):
        return self._current()

    def cuCtxPushCurrent(self, context):
        self._stack().append(int(context) - 1)

    def cuCtxPopCurrent(self):
        return self.cu.CUcontext(self._stack().pop() + 1)

    def cuCtxSynchronize(self):
        self._break_captures()
        self._wait_on_host([w for w in self.work if w.device == self._current()])

    # Streams and events.

    def cuStreamCreate(self, flags):
        self._current()
        return self.cu.CUstream(self.new_stream(flags))

    def cuStreamDestroy(self, stream):
        pass

    def cuStreamGetFlags(self, stream):
        return int(not self._blocks(int(stream)))

    def cuStreamQuery(self, stream):
        if self.on_stream(stream):
            raise Refusal(NOT_READY)

    def cuStreamSynchronize(self, stream):
        self._wait_on_host(self.on_stream(stream))

    def cuStreamWaitEvent(self, stream, event, flags):
        self.wait_for(stream, self._event(event))
        if self._captured_events.get(event):
            self.join_capture(int(stream), event)

    def cuLaunchKernel(self, function, *arguments):
        *sizes, _shared, stream, _values, _extra = arguments
        self._current()
        if min(sizes) < 1:
            raise Refusal(INVALID_VALUE)
        self.run(0, 0, stream)

    def cuEventCreate(self, flags):
        event = next(self._handles)
        self._events[event] = self._current(), set()
        return event

    def _event(self, event):
        if self._events.get(event, (None,))[0] != self._current():
            self.misuses.append("used an event of another context")
            raise Refusal(INVALID_HANDLE)
        return self._events[event][1]

    def cuEventRecord(self, event, stream):
        self._event(event)
        self._events[event] = self.device(), self.on_stream(stream)
        graph = self.captures.get(int(stream))
        self._captured_events[event] = graph and (graph, self._last_nodes[int(stream)])

    def cuCtxRecordEvent(self, context, event):
        self._event(event)
        self._break_captures()
        self._captured_events.pop(event, None)
        self._events[event] = self.device(), {w for w in self.work if w.device == int(context) - 1}

    def cuCtxWaitEvent(self, context, event):
        self._break_captures()
        for work in self._event(event):
            work.barred = True

    def cuEventQuery(self, event):
        if not all(work.done for work in self._event(event)):
            raise Refusal(NOT_READY)

    def cuEventSynchronize(self, event):
        self._wait_on_host(self._event(event))


_NO_RESULT = {"cuInit", "cuEventQuery", "cuStreamQuery", "cuLaunchKernel"}
