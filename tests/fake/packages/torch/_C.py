"""PyTorch's allocator: a free list for each stream and private pool, with slabs that it splits."""

import os
import threading
import time
import traceback
from types import SimpleNamespace

import tests.fake
from tests.fake.hardware import CARD_BYTES, Slabs

driver = tests.fake.activate()
settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
state = SimpleNamespace(expandable="expandable_segments:True" in settings, fraction=1.0, routings=0)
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


caches = [Slabs(_new_slab, _free_slab) for _ in driver.cards]


def _cuda_cudaCachingAllocator_raw_alloc(nbytes, stream):
    nbytes += -nbytes % 512
    _process_events()
    cache, shelf = caches[driver.device()], (stream, getattr(thread, "pool", (0, 0)))
    try:
        with driver.lock:
            ptr = cache.take_or_trim(nbytes, shelf, int(state.fraction * CARD_BYTES))
    except MemoryError:
        raise OutOfMemoryError("CUDA out of memory") from None
    blocks[ptr] = cache, nbytes
    _note("alloc", ptr, nbytes)
    return ptr


def _cuda_cudaCachingAllocator_raw_delete(ptr, streams=()):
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


def _cuda_emptyCache():
    assert not state.routings, "the cache was emptied while allocations were being routed"
    driver.finish([work for works, *_ in pending for work in works])
    _process_events()
    with driver.lock:
        for cache in caches:
            cache.trim()


def _cuda_memoryStats(device):
    cache = caches[device]
    return {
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


def _cuda_getCurrentRawStream(device):
    return getattr(thread, "stream", 0)


_cuda_getDevice, _cuda_setDevice = driver.device, driver.select
