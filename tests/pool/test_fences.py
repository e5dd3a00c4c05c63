"""A block's fences cover every stream that it met, and are recorded only where that is legal."""

import cupy
import pytest
import rmm

import bridges
from bridges._arrays.cupy_streams import as_cupy_stream
from bridges._cuda.streams import PER_THREAD
from bridges._pool.streams import streams_of
from tests.pool.test_captures import bare_capture, held
from tests.pool.test_holding import is_reused_early, rmm_stream
from tests.pool.test_streams import current_in_another_thread, loose
from tests.support import KIB, MIB, Exporter, address, allocate, launch, peek, script

pytestmark = pytest.mark.fake


def rmm_buffer(nbytes, handle):
    resource = rmm.mr.get_current_device_resource()
    return rmm.DeviceBuffer(size=nbytes, stream=rmm_stream(handle), mr=resource)


@pytest.mark.parametrize("nbytes", [KIB, 32 * MIB])
@pytest.mark.parametrize("streams", ["stuck, done", "done, stuck", "stuck, default"])
def test_a_block_waits_for_each_stream_that_a_kernel_used_it_on(fake, streams, nbytes):
    bridges.install("cupy", hold_limit="16MiB")
    array = allocate("numba", nbytes)
    for kind in streams.split(", "):
        work = launch(fake, array, 0 if kind == "default" else fake.new_stream(non_blocking=True))
        if kind == "done":
            fake.finish([work])
    del array
    assert not is_reused_early(fake, work.ptr, nbytes)


def test_the_guess_for_a_view_of_a_numba_array_is_never_given_up(fake):
    bridges.install("cupy", limit="1GiB")
    array = allocate("numba", 600 * MIB)
    with loose() as stream:
        work = fake.run(address(bridges.to_cupy(array)), 600 * MIB, stream.ptr)
    del array
    assert address(allocate("cupy", 600 * MIB)) == work.ptr and work.done


def test_a_block_that_its_home_reuses_early_still_waits_for_the_kernel_elsewhere(fake):
    bridges.install("cupy", limit="1GiB")
    stuck, third = (fake.new_stream(non_blocking=True) for _ in range(2))
    with loose() as home:
        kernel = launch(fake, allocate("cupy", 600 * MIB), stuck)
    with home:
        array = allocate("cupy", 600 * MIB)
    launch(fake, array, third)
    assert address(array) == kernel.ptr and kernel in fake.on_stream(third)


@pytest.mark.parametrize("name", ["driver", "rmm"])
def test_a_block_from_the_source_follows_a_free_that_did_not_pass_through_us(fake, name):
    bridges.install(name)
    theirs = fake.new_stream(non_blocking=True)
    earlier = fake.run(address(buffer := rmm_buffer(200 * MIB, theirs)), 200 * MIB, theirs)
    del buffer
    with loose() as home:
        array = allocate("cupy", 200 * MIB)
    assert address(array) == earlier.ptr and earlier in fake.on_stream(home.ptr)
    launch(fake, array, third := fake.new_stream(non_blocking=True))
    assert earlier in fake.on_stream(third)


def test_a_block_that_was_cut_for_any_stream_goes_back_only_when_it_is_finished(fake):
    bridges.install("cupy")
    resource, nbytes = rmm.mr.get_current_device_resource(), 32 * MIB
    fake.run(0, 0)
    ptr = resource.allocate(nbytes, rmm_stream(fake.new_stream(non_blocking=True)))
    fake.run(ptr, nbytes)
    resource.deallocate(ptr, nbytes, rmm_stream(0))
    assert not is_reused_early(fake, ptr, nbytes, "numba")


def test_so_does_a_block_of_a_source_that_has_been_replaced(fake):
    rmm.reinitialize(pool_allocator=True, initial_pool_size=0)
    bridges.install("rmm")
    with loose() as home:
        array = allocate("cupy", 32 * MIB)
        bridges.install(limit="1GiB")
        ptr = fake.run(address(array), 32 * MIB, home.ptr).ptr
        del array
    assert not is_reused_early(fake, ptr, 32 * MIB, "numba")


def test_another_threads_own_stream_is_not_mistaken_for_this_threads(fake):
    bridges.install("cupy")
    with current_in_another_thread(cupy.cuda.Stream.ptds) as thread:
        thread.submit(fake.run, 0, 0, PER_THREAD).result()
        fence = thread.submit(streams_of[0].find, PER_THREAD).result().next_fence()
        assert not fence.has_passed()
        fake.finish()
        assert thread.submit(fence.has_passed).result()


def test_blocks_stay_on_a_stream_that_only_another_thread_may_ask(fake):
    def work():
        return fake.run(address(array := allocate("cupy", 32 * MIB)), array.size, handle).ptr

    bridges.install("cupy", hold_limit="16MiB")
    handle = fake.new_stream(non_blocking=True)
    with current_in_another_thread(as_cupy_stream(handle)) as thread:
        assert not is_reused_early(fake, thread.submit(work).result(), 32 * MIB, "numba")


def test_a_captured_kernel_waits_on_the_host_for_its_arguments_last_owner(fake):
    bridges.install("cupy", hold_limit="16MiB")
    home, capturing = (fake.new_stream(non_blocking=True) for _ in range(2))
    earlier = fake.run(address(first := rmm_buffer(MIB, home)), MIB, home)
    del first
    view = bridges.device_array_from_ptr(address(buffer := rmm_buffer(MIB, home)), MIB, "u1")
    assert peek(view) == earlier.ptr and not earlier.done
    with bare_capture(fake, capturing) as graphs:
        launch(fake, view, capturing)
    assert earlier.done
    fake.cuGraphDestroy(graphs[0])
    del buffer


def test_a_graph_keeps_a_buffer_that_is_freed_on_its_stream(fake):
    bridges.install("cupy")
    buffer = rmm_buffer(MIB, handle := fake.new_stream(non_blocking=True))
    with bare_capture(fake, handle) as graphs:
        del buffer
    assert held() == MIB
    fake.cuGraphDestroy(graphs[0])
    assert held() == 0


def test_no_fence_is_recorded_in_a_capture(fake):
    bridges.install("cupy")
    with current_in_another_thread(stream := loose()):
        fence = streams_of[0].find(stream.ptr).next_fence()
        with bare_capture(fake, stream.ptr):
            fake.calls.clear()
            assert not fence.record() and not fake.calls["cuEventRecord"]


def test_nor_is_one_believed_if_a_capture_began_at_that_very_moment(fake):
    def begin_just_before(name):
        if name == "cuEventRecord":
            fake.cuStreamBeginCapture(stream.ptr, 2)

    bridges.install("cupy")
    with current_in_another_thread(stream := loose()):
        fence = streams_of[0].find(stream.ptr).next_fence()
        fake.failure = begin_just_before
        is_recorded = fence.record()
        fake.failure = None
        fake.cuStreamEndCapture(stream.ptr)
    assert not is_recorded


def test_the_default_stream_is_not_asked_while_a_capture_is_beginning(fake):
    bridges.install("cupy")
    streams = streams_of[0]
    with streams.gpu.working():
        assert streams.is_legacy_idle()
        with streams.beginning_capture():
            assert not streams.is_legacy_idle()


def test_a_copy_waits_for_the_last_owner_of_its_block(fake):
    bridges.install("cupy", hold_limit="16MiB")
    home, other = (fake.new_stream(non_blocking=True) for _ in range(2))
    earlier = fake.run(address(first := rmm_buffer(MIB, home)), MIB, home)
    del first
    buffer = rmm_buffer(MIB, home)
    bridges.memory.memset_async(buffer.ptr, 0, 8, stream=other)
    assert buffer.ptr == earlier.ptr and earlier in fake.on_stream(other)


def test_a_view_waits_for_the_stream_that_its_array_names(fake):
    bridges.install("cupy")
    work = fake.run(0, 0, handle := fake.new_stream(non_blocking=True))
    with loose() as consumer:
        bridges.to_cupy(Exporter(allocate("cupy", KIB), stream=handle))
    assert work in fake.on_stream(consumer.ptr)


def test_the_output_of_a_capture_waits_for_a_stream_that_was_current_later(fake):
    bridges.install("cupy")
    with loose() as stream, bare_capture(fake, stream.ptr) as graphs:
        output = allocate("cupy", 32 * MIB)
    with loose() as later:
        ptr = fake.run(address(output), 32 * MIB, later.ptr).ptr
    fake.cuGraphDestroy(graphs[0])
    del output
    assert not is_reused_early(fake, ptr, 32 * MIB, "numba")


def test_an_expandable_source_gets_a_private_block_back_only_when_it_is_finished():
    script(
        """
        import bridges, cupy, torch
        from tests.support import KIB, address, allocate, on_device
        pool = on_device(bridges.install("torch", hold_limit=0))
        for _ in range(2):
            work = fake.run(address(array := allocate("cupy", KIB)), KIB)
            del array
            pool.drain(False)
            assert pool.held.count() == 1
            fake.finish()
            bridges.trim()
        """,
        PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True",
    )
