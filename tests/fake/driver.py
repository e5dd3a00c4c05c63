"""The `cu*` functions, with the arguments and results that cuda.bindings has."""

import ctypes
import functools
import itertools
import os
import tempfile
import threading
from collections import Counter, defaultdict
from pathlib import Path
from types import SimpleNamespace

from tests.fake.allocators import Cache
from tests.fake.checkpoint_calls import CheckpointCalls
from tests.fake.graph_calls import GraphCalls
from tests.fake.hardware import (
    CAPTURE_UNSUPPORTED,
    CARD_BYTES,
    INVALID_CONTEXT,
    NO_DEVICE,
    NOT_INITIALIZED,
    NOT_PERMITTED,
    Refusal,
    Space,
)
from tests.fake.memory_calls import MemoryCalls
from tests.fake.stream_calls import Stream, StreamCalls


class Driver(MemoryCalls, StreamCalls, GraphCalls, CheckpointCalls):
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
        self.checkpoint_state, self.bytes_on_host = "running", None
        self.calls = Counter()
        self.misuses = []  # what the real driver would crash on, or silently get wrong
        self.failure = None  # called with each function's name; returns a status to fail with
        self.work = []
        self.host_waits = 0
        self.captures = {}  # stream -> graph
        self.lock = threading.RLock()
        self._streams = {}  # These are by handle.
        self._legacy = [Stream(device, False) for device in range(2)]
        self._blocking, self._per_thread, self._spare_handles = [], set(), []
        self._freed_behind = {}
        self._events = {}
        self._graphs = {}
        self._last_nodes = {}  # capturing stream -> the nodes that its next work follows
        self._captured_events = {}
        self._handles = itertools.count(1 << 20, 64)
        self._thread = threading.local()
        self._started_by = None

    # What tests call.

    def device(self, default=0):
        stack = self._stack()
        return stack[-1] if stack else default

    def select(self, device):
        self.contexts.add(device)
        self._stack()[-1:] = [device]

    def start_runtime(self):
        """A call of CUDA's runtime gives a thread that has no context the first device's."""
        self.select(self.device())

    def allocate(self, nbytes):
        self.cuInit(0)
        self.refuse_if_locked("an allocation")
        self.refuse_if_strict()
        with self.lock:
            self.contexts.add(self.device())
            return self.cards[self.device()].allocate(nbytes)

    def free(self, ptr, _nbytes=None):
        self.refuse_if_locked("a free")
        self.refuse_if_strict()
        self._wait_on_host(self.work)  # As on an H200, this waits for every stream.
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
            if not name.startswith("cuCheckpoint"):
                self.refuse_if_locked(name)
            if getattr(self._thread, "is_in_callback", False):
                self.misuses.append(f"called {name} in a stream callback")
                status = NOT_PERMITTED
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

    def _new_pool(self, device):
        return Cache(self.cards[device].allocate, self.free)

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

    def cuKernelSetAttribute(self, attribute, value, kernel, device):
        pass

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
        self._streams = {
            h: stream for h, stream in self._streams.items() if stream.device != device
        }

    def cuCtxGetCurrent(self):
        return self.cu.CUcontext(self.device(-1) + 1)

    def cuCtxGetDevice(self):
        return self._current()

    def cuCtxSetCurrent(self, context):
        self.select(int(context) - 1)

    def cuGetProcAddress(self, name, version, flags):
        """C may call the result, which does nothing."""
        self.calls[name] += 1
        return ctypes.cast(ctypes.CDLL(None).labs, ctypes.c_void_p).value, 0

    def cuCtxPushCurrent(self, context):
        self._stack().append(int(context) - 1)

    def cuCtxPopCurrent(self):
        return self.cu.CUcontext(self._stack().pop() + 1)

    def cuCtxSynchronize(self):
        self._break(self.captures.values(), CAPTURE_UNSUPPORTED)
        self._wait_on_host([w for w in self.work if w.device == self._current()])


_NO_RESULT = {"cuInit", "cuEventQuery", "cuStreamQuery", "cuLaunchKernel"}
