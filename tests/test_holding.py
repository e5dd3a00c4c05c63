"""No early reuse, shown on the fake driver, which finishes work only when told to."""

import threading
import weakref

import cupy
import pytest
import rmm

import bridges
from bridges._cuda.context import gpus
from bridges._cuda.streams import as_stream
from bridges._engine.held import BATCH_BLOCKS, MOST_READY
from tests.support import KIB, LIBRARIES, MIB, address, allocate, engine_of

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


def test_tiny_blocks_do_not_pile_up(caching_pool, fake):
    arrays = [allocate("helper", 1 + index % 7) for index in range(MOST_READY + 1000)]
    del arrays
    assert len(engine_of(caching_pool).held.regions()) <= MOST_READY + BATCH_BLOCKS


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
        size=MIB,
        stream=rmm.pylibrmm.stream.Stream(as_stream(stream)),
        mr=rmm.mr.get_current_device_resource(),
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


@pytest.mark.parametrize("between", ["nothing", "uninstall"])
def test_turning_safety_on_again_fences_the_frees_made_without_it(caching_pool, fake, between):
    name = caching_pool.snapshot().pool
    bridges.install(stream_safe=False)
    array = allocate("numba", MIB)
    ptr = address(array)
    fake.run(ptr, MIB, fake.new_stream(non_blocking=True))
    del array
    if between == "uninstall":
        bridges.uninstall()
    bridges.install(name, stream_safe=True)
    assert address(allocate("numba", MIB)) == ptr and not fake.races(ptr, MIB)


def test_frees_made_safely_in_a_pause_keep_their_fence_if_safety_goes_off_there(fake, cuda):
    bridges.install("cupy")
    with cuda.defer_cleanup():
        ptr = address(allocate("numba", MIB))
        fake.run(ptr, MIB, fake.new_stream(non_blocking=True))
        bridges.install(stream_safe=False)
    assert address(allocate("numba", MIB)) == ptr and not fake.races(ptr, MIB)


def test_borrowed_memory_and_the_pools_own_share_one_hold_limit(fake):
    foreign = [allocate("numba", MIB) for _ in range(40)]
    pointers = [weakref.ref(array.gpu_data.view(0).owner) for array in foreign]
    bridges.install("cupy", hold_limit="16MiB")
    views = [bridges.to_cupy(foreign.pop()) for _ in range(40)]
    ours = [allocate("cupy", MIB) for _ in range(40)]
    fake.run(0, 0, fake.new_stream(non_blocking=True))
    most = 0
    while ours:
        del ours[-1], views[-1]
        borrowed = (sum(pointer() is not None for pointer in pointers) - len(views)) * MIB
        most = max(most, borrowed + bridges.snapshot().held_bytes)
    assert 12 * MIB < most <= 18 * MIB


def test_borrowed_pinned_memory_outlasts_a_barrier_that_frees_its_batch(fake, cuda):
    bridges.install("cupy", hold_limit="1MiB")
    foreign = type("Foreign", (), {})()
    foreign.array = cuda.mapped_array(8, "u1")
    data = foreign.array.ctypes.data, False
    foreign.__cuda_array_interface__ = {"shape": (8,), "typestr": "|u1", "data": data}
    ours, view, owner = allocate("numba", 2 * MIB), bridges.to_numba(foreign), weakref.ref(foreign)
    fake.run(data[0], 8, fake.new_stream(non_blocking=True))
    del foreign, view, ours
    assert bridges.snapshot().held_bytes == 0 and owner() is not None
    bridges.trim()
    assert owner() is None
