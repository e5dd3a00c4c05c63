import contextlib
import itertools
import sys

from torch import _C
from torch._C import _cuda_beginAllocateCurrentThreadToPool, _cuda_endAllocateToPool

_numbers = itertools.count(1)


class MemPool:
    def __init__(self, allocator=None, use_on_oom=False):
        self.id = 0, next(_numbers)
        _C.pools_for_emergencies += [self.id] * use_on_oom


def caching_allocator_enable(value=True):
    _C._cuda_cudaCachingAllocator_enable(value)


@contextlib.contextmanager
def use_mem_pool(pool):
    _cuda_beginAllocateCurrentThreadToPool(0, pool.id)
    try:
        yield
    finally:
        _cuda_endAllocateToPool(0, pool.id)


def memory_snapshot():
    return [
        {
            "device": device,
            "address": start,
            "total_size": size,
            "stream": stream,
            "segment_pool_id": pool,
            "blocks": [
                {"size": nbytes, "state": "inactive"}
                for nbytes, slab in cache.pieces.values()
                if slab == start
            ],
        }
        for device, cache in enumerate(_C.caches)
        for start, (size, (stream, pool)) in cache.slabs.items()
    ]


def _record_memory_history(enabled="all", *options, clear_history=False):
    _C._cuda_record_memory_history(enabled, clear_history)


def _snapshot():
    if _C.history.entries:  # The real one asks this in order to describe their stacks.
        hasattr(sys.modules["torch"], "_inductor")
    blocks = [
        {"address": ptr, "requested_size": nbytes, "state": "active_allocated"}
        for ptr, (_, nbytes) in _C.blocks.copy().items()
    ]
    return {
        "allocator_settings": {"expandable_segments": _C.state.expandable},
        "segments": [{"blocks": blocks}],
        "device_traces": [_C.history.entries.copy()],
    }
