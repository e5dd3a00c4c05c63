"""PyTorch's allocator: a free list for each stream and private pool, with slabs that it splits."""

import contextlib
import os
import sys
import threading
import time
import traceback
from types import SimpleNamespace

import tests.fake
from tests.fake.allocators import TorchSlabs
from tests.fake.hardware import CARD_BYTES

driver = tests.fake.activate()
settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
state = SimpleNamespace(expandable="expandable_segments:True" in settings, fraction=1.0, routings=0)
state.is_caching = "PYTORCH_NO_CUDA_MEMORY_CACHING" not in os.environ
state.backend = "cudaMallocAsync" if "backend:cudaMallocAsync" in settings else "native"
observers, pools_for_emergencies = [], []
thread = threading.local()
blocks, pending = {}, []
history = SimpleNamespace(is_on=False, entries=[])


class OutOfMemoryError(RuntimeError):
    __module__ = "torch"


def _new_slab(nbytes):
    if driver._blocking_captures() and not _cuda_getCurrentRawStream(0):
        # PyTorch asks whether its current stream is capturing, and takes this answer for an error.
        raise RuntimeError(
            "CUDA error: operation would make the legacy stream depend on a capturing blocking "
            "stream"
        )
    mode = driver.cuThreadExchangeStreamCaptureMode(2)  # PyTorch may grow during its own captures.
    try:
        ptr = driver.allocate(nbytes)
    finally:
        driver.cuThreadExchangeStreamCaptureMode(mode)
    if state.expandable:
        driver.unexportable.add(ptr)
    return ptr


def _free_slab(ptr, nbytes):
    driver.unexportable.discard(ptr)
    driver.free(ptr)


caches = [TorchSlabs(_new_slab, _free_slab) for _ in driver.cards]


def _cuda_cudaCachingAllocator_raw_alloc(nbytes, stream):
    if not state.is_caching:
        return driver.allocate(nbytes)
    nbytes += -nbytes % 512
    _process_events()
    cache = caches[driver.device()]
    with driver.lock:
        ptr = _take(cache, nbytes, stream)
    if ptr is None:
        for observer in observers:
            observer(driver.device(), nbytes, cache.used, 0)
        raise OutOfMemoryError("CUDA out of memory")
    blocks[ptr] = cache, nbytes
    _note("alloc", ptr, nbytes)
    return ptr


def _take(cache, nbytes, stream):
    shelf, limit = (stream, getattr(thread, "pool", (0, 0))), int(state.fraction * CARD_BYTES)
    with contextlib.suppress(MemoryError):
        return cache.take(nbytes, shelf, limit)
    for pool in pools_for_emergencies:
        with contextlib.suppress(MemoryError):
            return cache.take(nbytes, (stream, pool), 1)
    with contextlib.suppress(MemoryError):
        return cache.take_or_trim(nbytes, shelf, limit)
    return None


def _cuda_cudaCachingAllocator_raw_delete(ptr):
    """It goes by whether the cache is on now. A tensor remembers how it was made."""
    (delete_cached if state.is_caching else driver.free)(ptr)


def _cuda_cudaCachingAllocator_enable(is_on):
    state.is_caching = is_on


def _cuda_attach_out_of_memory_observer(observer):
    observers.append(observer)


def delete_cached(ptr, streams=()):
    """`streams` are those of `record_stream`, on each of which an event is recorded now."""
    cache, nbytes = blocks.pop(ptr)
    _note("free_requested", ptr, nbytes)
    with driver.lock:
        works = set()
        for stream in streams:
            assert stream not in driver.captures, "the event of a free went into a capture"
            works |= driver.on_stream(stream)
        if works:
            pending.append((works, cache, ptr, nbytes))
        else:
            cache.give(ptr, nbytes)


def _process_events():
    with driver.lock:
        for entry in pending[:]:
            works, cache, ptr, nbytes = entry
            if all(work.done for work in works):
                pending.remove(entry)
                cache.give(ptr, nbytes)


def _note(action, ptr, nbytes):
    if history.is_on:
        stack = traceback.walk_stack(None) if action == "alloc" else ()
        frames = [{"filename": frame.f_code.co_filename, "line": line} for frame, line in stack]
        when = {"time_us": time.time_ns() // 1000, "user_metadata": _cuda_getMemoryMetadata()}
        entry = {"action": action, "addr": ptr, "size": nbytes, "frames": frames}
        history.entries.append(entry | when)


def _cuda_record_memory_history(enabled, clear_history):
    history.is_on = bool(enabled)
    if clear_history or not enabled:
        history.entries = []


_cuda_record_memory_history_legacy = _cuda_record_memory_history


def _cuda_isHistoryEnabled():
    return history.is_on


def _cuda_getMemoryMetadata():
    return getattr(thread, "metadata", "")


def _cuda_setMemoryMetadata(metadata):
    thread.metadata = metadata


def _empty_cache():
    assert not state.routings, "the cache was emptied while allocations were being routed"
    driver.finish([work for works, *_ in pending for work in works])
    _process_events()
    with driver.lock:
        for cache in caches:
            cache.trim()


def _cuda_memoryStats(device):
    if state.backend == "pluggable":
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats.")
    cache = caches[device]
    return {
        "allocated_bytes": {"all": {"current": cache.used}},
        "reserved_bytes": {"all": {"current": cache.reserved}},
        "active_bytes": {"all": {"current": cache.used}},
        "allocation": {"all": {"allocated": cache.allocations}},
    }


def _cuda_beginAllocateCurrentThreadToPool(device, pool):
    thread.pool = pool
    state.routings += 1


def _cuda_endAllocateToPool(device, pool):
    del thread.pool
    state.routings -= 1


def _cuda_getMemoryFraction(device):
    return state.fraction


def _cuda_setMemoryFraction(fraction, device):
    state.fraction = fraction


def _cuda_getCurrentRawStream(device):
    return getattr(thread, "stream", 0)


def _cuda_getDevice():
    return getattr(thread, "put_off_device", driver.device())


def _cuda_exchangeDevice(device):
    before = vars(thread).pop("put_off_device", driver.device())
    driver.select(device)
    return before


def _cuda_maybeExchangeDevice(device):
    """PyTorch puts off going back to a device on which that would create a context."""
    if device in driver.contexts:
        driver.select(device)
    else:
        thread.put_off_device = device


def _construct_storage_from_data_pointer(ptr, device, nbytes):
    return sys.modules["torch"].UntypedStorage(nbytes, ptr=ptr)


_cuda_emptyCache = _accelerator_emptyCache = _empty_cache
