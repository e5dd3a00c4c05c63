import contextlib
from types import SimpleNamespace

from torch import _C
from torch.cuda.memory import MemPool, memory_snapshot, use_mem_pool  # noqa: F401

OutOfMemoryError = _C.OutOfMemoryError
_state = SimpleNamespace(started=False, starting=False, queued=[])


def is_initialized():
    return _state.started


def _lazy_call(function):
    function() if _state.started else _state.queued.append(function)


def init():
    if not (_state.started or _state.starting):
        _C.driver.cuInit(0)
        _state.starting = True
        for function in _state.queued:
            function()
        _state.started = True


def get_allocator_backend():
    return _C.state.backend


def empty_cache():
    _C._cuda_emptyCache()


def memory_reserved(device=0):
    return _C._cuda_memoryStats(device)["reserved_bytes"]["all"]["current"]


def memory_allocated(device=0):
    return _C._cuda_memoryStats(device)["allocated_bytes"]["all"]["current"]


def set_per_process_memory_fraction(fraction):
    init()
    _C._cuda_setMemoryFraction(fraction, 0)


@contextlib.contextmanager
def device(number):
    before = _C._cuda_exchangeDevice(number)
    try:
        yield
    finally:
        _C._cuda_maybeExchangeDevice(before)


class Stream:
    def __init__(self, handle=None):
        self.cuda_stream = _C.driver.new_stream(non_blocking=True) if handle is None else handle
        self.stream_id, self.device_index = int(bool(self.cuda_stream)), 0

    def synchronize(self):
        _C.driver.cuStreamSynchronize(self.cuda_stream)


class ExternalStream(Stream):
    def __init__(self, handle, device=None):
        self.cuda_stream = self.stream_id = handle


def current_stream(device=None):
    return Stream(_C._cuda_getCurrentRawStream(device))


def default_stream(device=None):
    return Stream(0)


@contextlib.contextmanager
def stream(new):
    before, _C.thread.stream = _C._cuda_getCurrentRawStream(0), new.cuda_stream
    try:
        yield
    finally:
        _C.thread.stream = before


class CUDAGraph:
    """It captures in the strictest mode, and sends the capture's tensors to a private pool."""

    _handle = None

    def capture_begin(self):
        _C.driver.cuStreamBeginCapture(current_stream().cuda_stream, 0)
        _C.thread.pool = id(self), 0
        _C.state.routings += 1

    def capture_end(self):
        del _C.thread.pool
        _C.state.routings -= 1
        self._handle = _C.driver.cuStreamEndCapture(current_stream().cuda_stream)

    def __del__(self, destroy=_C.driver.cuGraphDestroy):
        if self._handle:
            destroy(self._handle)


@contextlib.contextmanager
def graph(cuda_graph):
    empty_cache()
    with stream(Stream()):
        cuda_graph.capture_begin()
        try:
            yield
        finally:
            cuda_graph.capture_end()
