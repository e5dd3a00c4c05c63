"""`bridges.memory`, and the cache of pinned memory."""

import ctypes

import cupy
import numpy as np
import pytest

import bridges
from bridges import memory
from bridges._pool.pinned import CACHE_BYTES, pinned
from bridges._pool.turns import NUMBAS_COUNT
from tests.support import MIB, address, allocate, contents


def test_data_goes_in_every_direction(pool):
    source, result = np.arange(256, dtype=np.uint8), np.zeros(256, np.uint8)
    hops = [
        memory.malloc_host(256),
        memory.malloc(256),
        memory.malloc_async(256),
        memory.malloc(256),
    ]
    assert bridges.snapshot().live_bytes == 768
    memory.memcpy(hops[0], source.ctypes.data, 256)
    memory.memcpy_async(hops[1], hops[0], 256)
    memory.memcpy_peer_async(hops[2], 0, hops[1], 0, 256)
    memory.memcpy_peer(hops[3], 0, hops[2], 0, 256)
    memory.memset_async(hops[3] + 250, 9, 6)
    memory.memcpy(result.ctypes.data, hops[3], 256)
    assert result.tolist() == [*range(250), *[9] * 6]
    memory.free_host(hops[0])
    memory.free(hops[1])
    memory.free_async(hops[2])
    memory.free_async(hops[3], cupy.cuda.Stream())
    assert bridges.snapshot().live_bytes == 0


def test_with_no_pool_it_comes_from_the_driver():
    ptr = memory.malloc(MIB)
    memory.memset(ptr, 200, MIB)
    assert contents(ptr, MIB) == {200} and bridges.snapshot().live_bytes == MIB
    free, total = memory.memory_info()
    assert 0 < free < total == bridges.snapshot().card_total_bytes
    assert memory.memory_info().total == total
    memory.free(ptr)


def test_the_libraries_own_pointers_are_addresses():
    bridges.install("cupy")
    ours, theirs = allocate("numba", 8), allocate("cupy", 8)
    pointers = ours.gpu_data, ours.gpu_data.device_pointer, ours.device_ctypes_pointer, theirs.data
    typed = ctypes.cast(address(ours), ctypes.POINTER(ctypes.c_float))
    for value, pointer in enumerate([*pointers, typed, ours[1:].gpu_data]):
        memory.memset(pointer, value, 4)
        assert bridges.device_array_from_ptr(pointer, 4, "u1").copy_to_host()[3] == value
    for array in (ours, theirs, np.zeros(8)):
        with pytest.raises(TypeError, match="destination must be an address.*ctypes.data"):
            memory.memcpy(array, address(ours), 8)


def test_a_failure_raises_and_zero_bytes_have_an_address(pool):
    with pytest.raises(bridges.OutOfMemoryError):
        memory.malloc(1 << 50)
    with pytest.raises(ValueError, match="nbytes"):
        memory.malloc_host(-1)
    ptrs = [memory.malloc(0), memory.malloc(0)]
    assert len({0, *ptrs}) == 3
    memory.memcpy(0, 0, 0)
    for ptr in ptrs:
        memory.free(ptr)


def test_a_wrong_free_touches_nothing(pool):
    ptr, host, array = memory.malloc(100), memory.malloc_host(100), allocate("cupy", 100)
    for free, wrong in [(memory.free, ptr + 1), (memory.free, address(array)), (memory.free, 0)]:
        with pytest.raises(ValueError, match="not a live address"):
            free(wrong)
    with pytest.raises(ValueError, match=r"use free_host\(\)"):
        memory.free(host)
    with pytest.raises(ValueError, match=r"use free\(\)"):
        memory.free_host(ptr)
    assert len(pool.allocations) == 2
    for free, right in ((memory.free, ptr), (memory.free_host, host)):
        free(right)
        with pytest.raises(ValueError, match="freed already"):
            free(right)


def test_nothing_goes_past_the_end_of_a_block(pool):
    small, large, host = allocate("numba", 100), allocate("cupy", 1000), memory.malloc_host(100)
    small, large, keep = address(small), address(large), (small, large)
    memory.memset(small, 1, 100)
    for call in (
        lambda: memory.memset(small, 2, 101),
        lambda: memory.memset_async(small + 50, 2, 51),
        lambda: memory.memcpy(small, large, 101),
        lambda: memory.memcpy_async(large, small + 99, 2),
        lambda: memory.memcpy(host, large, 101),
        lambda: memory.memcpy_peer(small, 0, large, 0, 101),
    ):
        with pytest.raises(ValueError, match="ends after"):
            call()
    for call, message in (
        (lambda: memory.memset(small, 256, 1), "value"),
        (lambda: memory.memset(np.zeros(1).ctypes.data, 0, 1), "neither GPU memory"),
        (lambda: memory.memcpy(small, 0, 1), "null"),
        (lambda: memory.memcpy(small, 4096, 1), "not memory"),
        (lambda: memory.memcpy_peer(small, 0, large, 99, 1), "device"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert contents(keep[0], 100) == {1}
    memory.free_host(host)


def test_a_copy_between_two_devices(pool, fake):
    source = memory.malloc(64)
    memory.memset(source, 5, 64)
    fake.select(1)
    target = memory.malloc(64)
    with pytest.raises(ValueError, match="not memory of GPU 0"):
        memory.memcpy_peer(target, 0, source, 1, 64)
    memory.memcpy_peer(target, 1, source, 0, 64)
    assert contents(target, 64) == {5}
    memory.free(source)
    memory.free(target)


@pytest.mark.gpu
def test_no_stream_means_cupys_current_one():
    from tests.races import delay

    bridges.install("cupy")
    array = cupy.zeros(8, np.uint8)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        delay(stream, 50_000_000)
        array.fill(1)
        memory.memset_async(array.data.ptr, 2, 8)
        assert array.tolist() == [2] * 8


def test_pinned_arrays_are_reused_and_the_cache_is_bounded(pool, cuda):
    seen = set()
    for _ in range(60):
        seen.add(cuda.pinned_array(MIB * 16, np.uint8).ctypes.data)
    # The first wait comes in Numba's turn, and where that falls depends on the earlier frees.
    assert len(seen) <= CACHE_BYTES // 2 // (16 * MIB) + NUMBAS_COUNT + 1
    assert pinned.on(0).usage().reserved <= len(seen) * 16 * MIB
    for step in range(1, 40):
        cuda.pinned_array(step * MIB // 2, np.uint8)
        assert pinned.on(0).usage().reserved <= 2 * CACHE_BYTES + 20 * MIB
    bridges.trim()
    assert pinned.on(0).usage().reserved == 0


@pytest.mark.parametrize("nbytes", [4096, 100 * MIB, 300 * MIB])
def test_pinned_memory_waits_for_a_finished_fence(fake, nbytes):
    bridges.install("cupy")
    for _ in range(300):
        ptr = memory.malloc_host(nbytes)
        assert not fake.races(ptr, nbytes)
        fake.run(ptr, nbytes, fake.new_stream(non_blocking=True))
        memory.free_host(ptr)


@pytest.mark.gpu
def test_the_host_cannot_overwrite_a_copy_in_flight():
    from tests.races import delay

    bridges.install("cupy")
    nbytes, stream = 16 * MIB, cupy.cuda.Stream(non_blocking=True)
    targets = [allocate("cupy", nbytes) for _ in range(30)]
    for value, target in enumerate(targets):
        ptr = memory.malloc_host(nbytes)
        ctypes.memset(ptr, value, nbytes)
        delay(stream, 10_000_000)
        memory.memcpy_async(address(target), ptr, nbytes, stream)
        memory.free_host(ptr)
    stream.synchronize()
    assert [contents(target, 4096) for target in targets] == [{value} for value in range(30)]


def test_freed_memory_is_not_written(caching_pool):
    ptr = memory.malloc(1024)
    memory.free(ptr)
    with pytest.raises(ValueError, match="has been freed"):
        memory.memset(ptr + 8, 1, 8)
