"""No early reuse, shown on the fake driver, which finishes work only when told to."""

import threading

import cupy
import pytest
import rmm

import bridges
from bridges._core.driver.context import gpus
from tests.support import KIB, LIBRARIES, MIB, address, allocate

SIZES = [KIB, 2 * MIB, 32 * MIB]  # many to a batch, one to a batch, and past the limit


def races_after_drop(fake, frees, allocates, nbytes):
    array = allocate(frees, nbytes)
    view = bridges.to_numba(array) if frees == "rmm" else array
    fake.run(address(view), nbytes, fake.new_stream(non_blocking=True))
    del array, view
    takers = (allocate(allocates, nbytes) for _ in range(300))
    return any(fake.races(address(taker), nbytes) for taker in takers)


@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("allocates", ["numba", "cupy", "rmm"])
@pytest.mark.parametrize("frees", LIBRARIES)
def test_a_block_under_a_kernel_is_not_reused(caching_pool, fake, frees, allocates, nbytes):
    bridges.install(hold_limit="16MiB")
    assert not races_after_drop(fake, frees, allocates, nbytes)
    fake.finish()
    bridges.install(stream_safe=False)
    bridges.trim()
    assert races_after_drop(fake, frees, allocates, nbytes), "the test cannot see a race"


@pytest.mark.parametrize("nbytes", SIZES)
def test_a_drop_does_not_block_the_host(caching_pool, fake, nbytes):
    bridges.install(hold_limit="16MiB")
    arrays = [allocate("numba", nbytes) for _ in range(40)]
    while arrays:
        fake.run(address(arrays[-1]), nbytes)
        arrays.pop()
        assert bridges.snapshot().held_bytes <= 18 * MIB
    assert fake.host_waits == 0


def test_a_busy_gpu_makes_allocations_wait_and_needs_no_barrier(caching_pool, fake):
    bridges.install(hold_limit="16MiB")
    for _ in range(200):
        array = allocate("numba", MIB // 2)
        fake.run(address(array), MIB // 2, fake.new_stream(non_blocking=True))
        del array
    assert fake.host_waits > 0
    assert fake.calls["cuCtxWaitEvent"] == 0
    assert bridges.snapshot().reserved_bytes <= 17 * MIB


def test_one_fence_serves_a_batch(caching_pool, fake):
    for _ in range(1280):
        allocate("cupy", KIB)
    assert fake.calls["cuCtxRecordEvent"] == 10


def test_tiny_and_varied_blocks_do_not_pile_up(caching_pool, fake):
    for nbytes in range(1, 3000):
        allocate("helper", nbytes)
    assert len(caching_pool._lanes[0].holding.chunks()) < 600


def test_nothing_is_reused_until_the_outermost_defer_cleanup_ends(pool, cuda):
    bridges.install(hold_limit="1MiB")
    with cuda.defer_cleanup():
        with cuda.defer_cleanup():
            seen = {address(allocate("numba", 2 * MIB)) for _ in range(5)}
        seen |= {address(allocate("cupy", 2 * MIB)) for _ in range(5)}
        assert (len(seen), bridges.snapshot().held_bytes) == (10, 20 * MIB)
    assert bridges.snapshot().held_bytes == 0


def test_managed_memory_waits_for_a_finished_fence(fake):
    cupy.cuda.set_allocator(cupy.cuda.MemoryPool(cupy.cuda.malloc_managed).malloc)
    bridges.install("cupy", hold_limit="1MiB")
    for _ in range(5):
        array = allocate("cupy", 2 * MIB)
        assert not fake.races(address(array), 2 * MIB, on_host=True)
        fake.run(address(array), 2 * MIB, fake.new_stream(non_blocking=True))
        del array
    assert bridges.snapshot().reserved_bytes <= 4 * MIB


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("name", ["rmm", "driver"])
def test_a_block_that_rmm_freed_natively_is_ready_on_every_stream(fake, name, safe):
    bridges.install(name, stream_safe=safe)
    stream = cupy.cuda.Stream(non_blocking=True)
    buffer = rmm.DeviceBuffer(
        size=MIB, stream=rmm.pylibrmm.stream.Stream(stream), mr=rmm.mr.get_current_device_resource()
    )
    ptr = buffer.ptr
    fake.run(ptr, MIB, stream.ptr)
    del buffer
    array = allocate("numba", MIB)
    assert address(array) == ptr
    assert bool(fake.races(ptr, MIB)) != safe


def test_a_cupy_array_from_before_install_is_ready_on_every_stream(fake):
    early = allocate("cupy", MIB)
    bridges.install("cupy")
    first = allocate("numba", KIB)
    ptr = address(early)
    fake.run(ptr, MIB)
    del early
    array = allocate("numba", MIB)
    assert address(array) == ptr
    assert not fake.races(ptr, MIB)
    del first


def test_an_old_driver_gets_a_synchronize_for_each_batch(fake, monkeypatch):
    monkeypatch.setattr(gpus[0], "_has_context_events", False)
    bridges.install("cupy", hold_limit="16MiB")
    assert not any(races_after_drop(fake, "numba", "cupy", nbytes) for nbytes in SIZES)
    assert fake.calls["cuCtxSynchronize"] and not fake.calls["cuCtxRecordEvent"]


def test_without_stream_safety_nothing_waits_on_the_whole_context(pool, fake):
    bridges.install(stream_safe=False)
    fake.calls.clear()
    for nbytes in SIZES:
        bridges.to_numba(allocate("rmm", nbytes))
        allocate("numba", nbytes)
    bridges.trim()
    assert not {"cuCtxRecordEvent", "cuCtxWaitEvent", "cuCtxSynchronize"} & set(fake.calls)


def test_blocks_come_from_and_go_back_to_their_own_device(pool, cuda, fake):
    with cuda.gpus[1]:
        arrays = [
            allocate(library, 100 * MIB) for library in ("numba", "helper", "cupy", "cuda.core")
        ]
        assert all(fake.cards[1].around(address(array)) for array in arrays)
    assert (bridges.snapshot(1).live_bytes, bridges.snapshot().live_bytes) == (400 * MIB, 0)
    arrays.pop()  # with the other device current
    thread = threading.Thread(target=arrays.clear)  # and with none
    thread.start()
    thread.join()
    bridges.trim()
    assert (bridges.snapshot(1).reserved_bytes, fake.device()) == (0, 0)


def test_a_fence_that_hits_a_hidden_capture_keeps_the_blocks_and_names_the_remedy(fake):
    bridges.install("cupy", hold_limit="1MiB")
    array = allocate("numba", 2 * MIB)
    fake.cuStreamBeginCapture(fake.new_stream(non_blocking=True), None)
    with pytest.warns(RuntimeWarning, match="defer_cleanup"):
        del array
    assert bridges.snapshot().held_bytes == 2 * MIB


def test_no_fence_is_tried_while_a_blocking_stream_captures(fake):
    bridges.install("cupy", hold_limit="1MiB")
    array, stream = allocate("numba", 2 * MIB), fake.new_stream()
    fake.cuStreamBeginCapture(stream, None)
    del array
    fake.cuStreamEndCapture(stream)  # raises if the capture was broken
    assert bridges.snapshot().held_bytes == 2 * MIB


def test_turning_safety_off_keeps_the_promise_for_earlier_frees(caching_pool, fake):
    array = allocate("numba", KIB)
    fake.run(address(array), KIB, fake.new_stream(non_blocking=True))
    del array
    bridges.install(stream_safe=False)
    assert not fake.races(address(allocate("numba", KIB)), KIB)
