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
    return "cudaMallocAsync" if "backend:cudaMallocAsync" in _C.settings else "native"


def empty_cache():
    _C._cuda_emptyCache()


def memory_reserved(device=0):
    return _C.caches[device].reserved


def memory_allocated(device=0):
    return _C.caches[device].used


def set_per_process_memory_fraction(fraction):
    _C.state.fraction = fraction


def ExternalStream(handle, device=None):
    return SimpleNamespace(cuda_stream=handle, stream_id=handle)


def current_stream(device=None):
    return SimpleNamespace(cuda_stream=_C._cuda_getCurrentRawStream(device), stream_id=1)


def default_stream(device=None):
    return SimpleNamespace(cuda_stream=0, stream_id=0)


class CUDAGraph:
    def capture_begin(self):
        raise NotImplementedError("captures are tested on a GPU")
