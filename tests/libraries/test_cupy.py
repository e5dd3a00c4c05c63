"""CuPy code that worked before `install()` goes on working."""

import threading

import cupy
import numpy as np
import pytest

import bridges
from bridges._cuda import memory
from bridges._libraries import patches
from tests.support import MIB, POOLS, address, allocate, on_device, script


@pytest.mark.parametrize("name", POOLS)
def test_the_default_pool_tells_the_truth_and_frees(name):
    default = cupy.get_default_memory_pool()  # kept from before, as at the top of a notebook
    bridges.install(name)
    array = allocate("cupy", MIB)
    assert default.used_bytes() == MIB <= default.total_bytes()
    del array
    assert default.used_bytes() == 0 and default.free_bytes() == default.total_bytes()
    default.free_all_blocks()
    now = bridges.snapshot()
    assert (default.total_bytes(), now.held_bytes, now.reserved_bytes) == (0, 0, 0)
    assert cupy.get_default_memory_pool() is default


def test_other_memory_pools_answer_for_themselves(pool):
    other, array = cupy.cuda.MemoryPool(), allocate("cupy", MIB)
    pointer = other.malloc(512)
    assert other.used_bytes() == 512
    del array, pointer


def test_a_compiled_class_can_be_patched_under_existing_objects():
    kind = cupy.cuda.memory.MemoryPool
    early, patch = kind(), patches.Patch(kind, "n_free_blocks")
    patch.apply(lambda self: "patched")
    try:
        assert early.n_free_blocks() == "patched"
    finally:
        patch.undo()
    assert vars(kind)["n_free_blocks"] is patch.original


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("when", ["before", "after"])
def test_set_limit_is_honoured(name, when):
    default = cupy.get_default_memory_pool()
    steps = [lambda: default.set_limit(size=128 * MIB), lambda: bridges.install(name)]
    for step in steps if when == "before" else reversed(steps):
        step()
    for _ in range(5):
        allocate("cupy", 50 * MIB)
    kept = allocate("cupy", 70 * MIB)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="limit 128.0 MiB"):
        allocate("cupy", 70 * MIB)
    default.set_limit(size=0)
    assert address(allocate("cupy", 70 * MIB)) != address(kept)


@pytest.mark.gpu
@pytest.mark.parametrize("name", POOLS)
def test_the_limit_in_the_environment_is_honoured(name):
    script(
        f"""
        import cupy, pytest, bridges
        bridges.install({name!r})
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="limit"):
            cupy.empty(200 << 20, "u1")
        assert cupy.empty(50 << 20, "u1").size
        """,
        CUPY_GPU_MEMORY_LIMIT=str(128 * MIB),
    )


@pytest.mark.parametrize("pooled", [True, False])
def test_managed_memory_is_adopted_or_refused(pooled):
    managed = cupy.cuda.malloc_managed
    theirs = cupy.cuda.MemoryPool(managed).malloc if pooled else managed
    cupy.cuda.set_allocator(theirs)
    with pytest.raises(RuntimeError, match="would drop"):
        bridges.install("driver")
    bridges.install("cupy")
    arrays = allocate("cupy", 1000), allocate("numba", 1000)
    assert all(memory.locate(address(array)).host_visible for array in arrays)
    assert arrays[0].data.mem.identity == "ManagedMemory"
    with pytest.raises(RuntimeError, match="would drop"):
        bridges.install("rmm")
    bridges.uninstall()
    assert cupy.cuda.get_allocator() == theirs


def test_a_given_pool_supplies_the_memory():
    theirs = cupy.cuda.MemoryPool()
    bridges.install(bridges.CupyPool(theirs))
    array = allocate("numba", MIB)
    assert theirs.used_bytes() == MIB
    del array
    with pytest.raises(TypeError, match="MemoryPool"):
        bridges.CupyPool("default")


def test_an_allocator_set_after_install_is_left_alone(pool):
    theirs = cupy.cuda.MemoryPool().malloc
    cupy.cuda.set_allocator(theirs)
    record = bridges.snapshot().libraries["cupy"]
    assert not record.shared and "has left" in record.reason
    with pytest.warns(RuntimeWarning, match="cupy is not on the shared pool"):
        bridges.install()
    bridges.uninstall()
    assert cupy.cuda.get_allocator() == theirs


def test_streams_share_freed_memory(caching_pool):
    bridges.install(hold_limit="16MiB")
    for _ in range(4):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            allocate("cupy", 128 * MIB)
            assert cupy.cuda.get_current_stream() is stream
    assert bridges.snapshot().reserved_bytes < 256 * MIB


def test_a_captures_temporaries_stay_out_of_reuse_until_its_graph_is_gone(pool):
    bridges.install(hold_limit="1MiB")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        temporaries = {address(allocate("cupy", 2 * MIB)) for _ in range(50)}
        graph = stream.end_capture()
    assert len(temporaries) == 1, "as in CuPy's own pool, a captured loop reuses its temporaries"
    bridges.trim()
    assert address(allocate("numba", 2 * MIB)) not in temporaries
    assert bridges.snapshot().held_bytes == 2 * MIB
    del graph
    assert any(bridges.trim() is not None and not bridges.snapshot().held_bytes for _ in range(500))


@pytest.mark.gpu
def test_a_cupy_graph_that_forks_replays_rightly(pool):
    from tests.races import delay

    main, side = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    out = cupy.full(1000, 0.0) + 0
    delay(side, 1)
    cupy.add(out, 1, out=out)
    cupy.cuda.Device().synchronize()
    with main:
        main.begin_capture()
        temporary = cupy.full(1000, 1.0)
        side.wait_event(main.record())
        with side:
            delay(side, 20_000_000)
            cupy.add(temporary, 1, out=out)
        del temporary
        other = cupy.full(1000, 7.0)
        main.wait_event(side.record())
        graph = main.end_capture()
    graph.launch(main)
    main.synchronize()
    assert (out == 2).all() and (other == 7).all()


def test_frees_in_another_thread_do_not_break_a_capture(pool):
    bridges.install(hold_limit="1MiB")
    unrelated = [allocate("numba", 2 * MIB) for _ in range(3)]
    stream = cupy.cuda.Stream(non_blocking=True)
    stream.begin_capture()
    thread = threading.Thread(target=unrelated.clear)
    thread.start()
    thread.join()
    assert stream.end_capture() is not None


@pytest.mark.gpu
@pytest.mark.parametrize("non_blocking", [True, False])
def test_a_cupy_graph_replays_without_touching_later_arrays(pool, non_blocking):
    bridges.install(hold_limit="4MiB")
    x = cupy.arange(1 << 18, dtype=np.float32)
    (x * 2 + 1).sum()
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=non_blocking) as stream:
        stream.begin_capture()
        y = x
        for _ in range(100):
            y = y * 1 + 1
        graph = stream.end_capture()
    later = [cupy.full(1 << 18, 7, np.float32) for _ in range(100)]
    cupy.cuda.Device().synchronize()
    graph.launch(stream)
    stream.synchronize()
    assert (y == x + 100).all() and all((array == 7).all() for array in later)


@pytest.mark.gpu
def test_ordinary_cupy_work(pool):
    host = np.random.default_rng(0).random((64, 64))
    x = cupy.asarray(host)
    assert np.allclose(cupy.sort(x, axis=None).get(), np.sort(host, axis=None))
    assert np.allclose(
        cupy.concatenate([x, x]).cumsum().get(), np.concatenate([host, host]).cumsum()
    )
    assert cupy.from_dlpack(x).data.ptr == x.data.ptr and cupy.shares_memory(x, x[1:])


@pytest.mark.gpu
def test_per_thread_default_streams_share_too():
    script(
        """
        import threading, cupy, bridges
        bridges.install("cupy", hold_limit="1MiB")
        for _ in range(3):
            thread = threading.Thread(target=lambda: cupy.ones(64 << 20, "u1").sum())
            thread.start()
            thread.join()
        assert bridges.snapshot().reserved_bytes < 128 << 20
        assert bridges.to_numba(cupy.arange(5)).copy_to_host().sum() == 10
        """,
        CUPY_CUDA_PER_THREAD_DEFAULT_STREAM="1",
    )


def test_tiny_regions_stay_ready_through_large_requests():
    held = on_device(bridges.install("cupy", hold_limit="16MiB")).held
    small = [allocate("numba", nbytes) for nbytes in (1000, MIB)]
    del small
    for nbytes in range(5 * MIB, 12 * MIB, MIB):
        allocate("cupy", nbytes)
    assert [region.nbytes for region in held.regions()] == [1000]


@pytest.mark.gpu
@pytest.mark.parametrize(("nbytes", "live"), [(1000, True), (MIB, False)])
def test_a_small_block_does_not_keep_a_slab_from_a_large_request(nbytes, live):
    bridges.install("cupy", hold_limit="16MiB")
    slab = address(allocate("cupy", 32 * MIB))
    kept = [allocate("cupy", nbytes)] * live
    assert address(allocate("cupy", 32 * MIB)) == slab
    assert bridges.snapshot().reserved_bytes == 32 * MIB + 1024 * len(kept)


def test_get_limit_gives_the_limit_that_binds(pool):
    default = cupy.get_default_memory_pool()
    bridges.install(limit="256MiB")
    assert default.get_limit() == 256 * MIB
    default.set_limit(128 * MIB)
    assert default.get_limit() == 128 * MIB == bridges.snapshot().limit_bytes
    default.set_limit(512 * MIB)
    assert default.get_limit() == 256 * MIB == bridges.snapshot().limit_bytes
    bridges.uninstall()
    assert default.get_limit() == 512 * MIB


def test_its_limit_can_be_lifted_after_the_pool_has_changed_source():
    default = cupy.get_default_memory_pool()
    bridges.install()
    allocate("cupy", MIB)
    default.set_limit(100 * MIB)
    bridges.install(libraries="cupy")
    default.set_limit(0)
    assert default.get_limit() == 0 and allocate("cupy", 200 * MIB).size
