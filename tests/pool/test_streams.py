"""A block follows CuPy's streams, and a stream that is stuck holds up nothing else."""

import _thread
import contextlib
import gc
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import cupy
import pytest

import bridges
from bridges._arrays.cupy_streams import as_cupy_stream
from bridges._cuda.streams import Stream
from bridges._pool.crowding import MOST_GUESSED
from tests.pool.test_holding import SIZES, is_reused_early
from tests.support import KIB, MIB, address, allocate, launch, on_device, script

pytestmark = pytest.mark.fake


def loose():
    return cupy.cuda.Stream(non_blocking=True)


def in_a_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


@contextlib.contextmanager
def current_in_another_thread(stream):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(stream.use).result()
        yield thread


def reserved():
    return bridges.snapshot().reserved_bytes


@pytest.mark.parametrize("nbytes", [KIB, 8 * MIB, 200 * MIB])
def test_with_one_stream_a_block_is_reused_at_once_and_its_free_calls_nothing(fake, nbytes):
    bridges.install()
    for _ in range(100):
        array = allocate("cupy", nbytes)
        fake.run(address(array), nbytes)
        fake.calls.clear()
        del array
        assert not fake.calls
    assert reserved() == nbytes and not fake.host_waits


@pytest.mark.parametrize("non_blocking", [True, False])
def test_so_it_is_on_a_stream_of_the_programs_own(non_blocking):
    script(f"""
        import bridges, cupy
        from tests.support import MIB, address, allocate
        bridges.install()
        with cupy.cuda.Stream(non_blocking={non_blocking}) as stream:
            ptr = fake.run(address(allocate("cupy", MIB)), MIB, stream.ptr).ptr
            fake.calls.clear()
            assert all(address(allocate("cupy", MIB)) == ptr for _ in range(100))
            assert set(fake.calls) <= {{"cuStreamIsCapturing", "cuCtxGetDevice"}}, fake.calls
    """)


@pytest.mark.parametrize("nbytes", [MIB, 200 * MIB])
def test_with_one_stream_a_freed_array_is_pytorchs_at_once(fake, nbytes):
    bridges.install()
    ptr = fake.run(address(array := allocate("cupy", nbytes)), nbytes).ptr
    del array
    assert address(allocate("torch", nbytes)) == ptr and not fake.host_waits


def test_a_loop_keeps_only_a_little_from_the_source():
    bridges.install()
    for _ in range(100):
        allocate("cupy", MIB)
    arrays = [allocate("cupy", MIB) for _ in range(200)]
    del arrays
    assert 0 < bridges.snapshot().held_bytes <= 32 * MIB


def use_on(stream, fake, array):
    with stream:
        return fake.run(address(array), array.size, stream.ptr).ptr


def use_on_a_destroyed_stream(fake, array):
    handle = fake.new_stream(non_blocking=True)
    use_on(as_cupy_stream(Stream(handle)), fake, array)
    fake.cuStreamDestroy(handle)
    with loose() as same_handle:
        assert same_handle.ptr == handle


def use_and_stay(fake, array):
    fake.run(address(array), array.size, loose().use().ptr)


USES = {
    "here": lambda fake, array: use_on(loose(), fake, array),
    "per-thread": lambda fake, array: use_on(cupy.cuda.Stream.ptds, fake, array),
    "destroyed": use_on_a_destroyed_stream,
    "left current": use_and_stay,
}


@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("where", ["this thread", "another"])
@pytest.mark.parametrize("use", USES)
def test_a_block_waits_for_each_stream_that_was_current_in_its_life(fake, use, where, nbytes):
    bridges.install("cupy", hold_limit="16MiB")
    with loose() as home:
        arrays = [allocate("cupy", nbytes)]
        ptr = address(arrays[0])
        (in_a_thread if where == "another" else lambda f: f())(lambda: USES[use](fake, arrays[0]))
        home.use()
        arrays.clear()
        takers = [allocate("cupy", nbytes) for _ in range(200 if nbytes < MIB else 4)]
        assert not any(fake.races(address(taker), nbytes, home.ptr) for taker in takers)
    assert not is_reused_early(fake, ptr, nbytes, "numba")


def test_that_may_have_been_current_in_another_thread_from_before_its_birth(fake):
    bridges.install("cupy")
    with current_in_another_thread(other := loose()):
        ptr = fake.run(address(array := allocate("cupy", KIB)), KIB, other.ptr).ptr
        del array
        assert not is_reused_early(fake, ptr, KIB)


@pytest.mark.parametrize("lives", ["throughout", "only meanwhile"])
def test_any_other_thread_is_on_the_default_stream_until_it_says_otherwise(lives):
    script(f"""
        import threading, bridges, cupy
        from tests.support import MIB, address, allocate
        bridges.install()
        if {lives == "throughout"}:
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        with cupy.cuda.Stream(non_blocking=True):
            ptr = address(array := allocate("cupy", MIB))
            if {lives == "throughout"}:
                fake.run(ptr, MIB)
            else:
                (thread := threading.Thread(target=fake.run, args=[ptr, MIB])).start()
                thread.join()
            del array
            assert all(address(allocate("cupy", MIB)) != ptr for _ in range(50))
    """)


@pytest.mark.parametrize("is_owned", [True, False])
def test_a_block_leaves_its_home_only_after_work_that_was_queued_there_unseen(fake, is_owned):
    bridges.install("cupy")
    home = loose() if is_owned else as_cupy_stream(fake.new_stream(non_blocking=True))
    with home:
        array = allocate("cupy", 8 * MIB)
    ptr = fake.run(address(array), 8 * MIB, home.ptr).ptr
    del array, home
    assert not is_reused_early(fake, ptr, 8 * MIB, "numba")


def test_nor_does_it_leave_another_threads_own_stream_which_we_cannot_ask(fake):
    def work():
        cupy.cuda.Stream.ptds.use()
        return fake.run(address(array := allocate("cupy", 100 * MIB)), array.size, 2).ptr

    bridges.install("cupy")
    with ThreadPoolExecutor(1) as thread:
        ptr = thread.submit(work).result()
        assert not is_reused_early(fake, ptr, 100 * MIB, "numba")


def test_a_large_region_at_home_is_cut_up_for_smaller_requests_once_it_is_finished(fake):
    bridges.install()
    with loose() as home:
        fake.finish([fake.run(address(allocate("cupy", 1500 * MIB)), 1500 * MIB, home.ptr)])
        assert len([allocate("cupy", 200 * MIB) for _ in range(5)]) == 5


def test_a_loader_needs_few_blocks_while_the_other_threads_stream_is_idle():
    bridges.install("cupy", hold_limit="1GiB")
    with current_in_another_thread(cupy.cuda.Stream.null), loose():
        assert len({address(allocate("cupy", MIB)) for _ in range(2000)}) < 70


def test_a_stream_that_was_destroyed_is_not_touched_from_another_thread(fake):
    bridges.install("cupy")
    handle = fake.new_stream(non_blocking=True)
    with current_in_another_thread(as_cupy_stream(handle)):
        fake.cuStreamDestroy(handle)
        for _ in range(100):
            allocate("cupy", 8 * MIB)
        assert not fake.misuses
        assert fake.new_stream(non_blocking=True) == handle  # That thread will fence it as it ends.


def test_an_array_that_meets_many_streams_forgets_only_those_that_are_done(fake):
    bridges.install("cupy")
    weights = allocate("numba", KIB)
    stuck = launch(fake, weights, fake.new_stream(non_blocking=True))
    for _ in range(300):
        fake.finish([launch(fake, weights, fake.new_stream(non_blocking=True))])
    assert len(weights.gpu_data.block._region.uses) < 20
    del weights
    on_device(bridges.current_pool()).drain(False)
    assert not is_reused_early(fake, stuck.ptr, KIB, "numba")


@pytest.mark.parametrize("library", ["cupy", "numba"])
def test_a_thread_that_python_did_not_start_gives_memory_back_too(pool, fake, library):
    def work():
        try:
            fake.select(0)
            outcome.put(len([address(allocate(library, n * MIB)) for n in range(100, 400, 20)]))
        except Exception as error:
            outcome.put(repr(error))

    outcome = queue.Queue()
    _thread.start_new_thread(work, ())
    assert outcome.get() == 15


def test_streams_that_come_and_go_leave_nothing_behind(fake):
    bridges.install("cupy", hold_limit="16MiB")
    streams_before = len(fake._streams)
    for number in range(800):
        handle = fake.new_stream(non_blocking=True)
        with as_cupy_stream(handle) if number % 2 else loose():
            array = allocate("cupy", MIB)
        fake.cuStreamDestroy(handle)
        del array
    gc.collect()  # A stream and its last fence refer to each other.
    assert reserved() <= 64 * MIB and len(fake._streams) < streams_before + 100


def test_a_new_stream_with_an_old_handle_does_not_inherit_the_old_ones_blocks(fake):
    bridges.install("cupy")
    array = allocate("numba", KIB)
    handle = fake.new_stream(non_blocking=True)
    first = launch(fake, array, handle)
    fake.cuStreamDestroy(handle)
    assert fake.new_stream(non_blocking=True) == handle
    fake.finish([launch(fake, array, handle)])
    del array
    assert not first.done and not is_reused_early(fake, first.ptr, KIB, "numba")


def test_no_fence_makes_one_blocking_stream_wait_for_another(fake):
    bridges.install("cupy", hold_limit="16MiB")
    stuck, other = fake.run(0, 0, fake.new_stream()), fake.new_stream()
    with current_in_another_thread(cupy.cuda.Stream.null), loose():
        for nbytes in SIZES * 40:
            allocate("cupy", nbytes)
    assert stuck not in fake.on_stream(other) and not stuck.done


@pytest.mark.parametrize("name", ["cupy", "torch"])
@pytest.mark.parametrize("home", ["default", "side"])
def test_beside_a_stream_that_is_stuck_memory_levels_off_with_no_wait(fake, name, home):
    bridges.install(name, hold_limit="16MiB")
    side, rng = loose(), random.Random(0)
    stuck, home = (side, cupy.cuda.Stream.null)[:: 1 if home == "default" else -1]
    kernel = fake.run(0, 0, stuck.ptr)
    with current_in_another_thread(stuck), home:
        for _ in range(3000):
            allocate("cupy", int(2 ** rng.uniform(9, 25)))
    assert not kernel.done and kernel not in fake.on_stream(home.ptr)
    assert reserved() <= 400 * MIB


def test_guesses_about_a_stuck_stream_pause_until_it_has_caught_up(fake):
    bridges.install("cupy", hold_limit="16MiB")
    with current_in_another_thread(other := loose()):
        fake.run(0, 0, other.ptr)
        for _ in range(100):
            allocate("cupy", MIB)
        assert len({address(allocate("cupy", MIB)) for _ in range(100)}) == 1
        fake.finish()
        for _ in range(600):
            allocate("cupy", MIB)
        ptr = fake.run(address(array := allocate("cupy", MIB)), MIB, other.ptr).ptr
        del array
        assert address(allocate("cupy", MIB)) != ptr


def test_a_likely_guess_is_the_last_to_be_given_up(fake):
    bridges.install("cupy")
    array, stuck = allocate("cupy", KIB), loose()
    with current_in_another_thread(stuck):
        ptr = fake.run(address(array), KIB, stuck.ptr).ptr
        del array
        seen = {address(allocate("cupy", KIB)) for _ in range(4 * MOST_GUESSED)}
    assert ptr not in seen and len(seen) < 2 * MOST_GUESSED


@pytest.mark.parametrize("limit", [None, "1GiB"])
@pytest.mark.parametrize("held_by", ["a guess", "a kernel"])
def test_when_memory_is_short_a_held_block_is_reused_on_its_home(fake, held_by, limit):
    bridges.install("cupy", limit=limit)
    nbytes, stuck = (600 if limit else 1200) * MIB, loose()
    array = allocate("cupy", nbytes)
    with stuck:
        kernel = (
            launch(fake, array, stuck.ptr) if held_by == "a kernel" else fake.run(0, 0, stuck.ptr)
        )
    ptr = address(array)
    del array
    assert address(allocate("cupy", nbytes)) == ptr and not kernel.done
    assert (kernel in fake.on_stream(0)) == (held_by == "a kernel")


def test_a_kernel_that_is_stuck_holds_its_blocks_up_to_a_fifth_of_the_card(fake):
    bridges.install("cupy", hold_limit="16MiB")
    stuck = fake.new_stream(non_blocking=True)
    for count in range(1, 60):
        array = allocate("cupy", 16 * MIB)
        assert not fake.races(address(array), 16 * MIB, 0)
        assert not fake.on_stream(0) or count > 20
        launch(fake, array, stuck)
        del array
    assert reserved() < 500 * MIB and not fake.host_waits


def test_a_home_stream_that_is_stuck_goes_on_reusing_its_own_blocks(fake):
    bridges.install("cupy", hold_limit="16MiB")
    rng = random.Random(0)
    with loose() as home:
        fake.run(0, 0, home.ptr)
        for _ in range(500):
            allocate("cupy", rng.randrange(4 * MIB, 32 * MIB))
    assert reserved() < 300 * MIB and not fake.host_waits


def test_one_stuck_stream_holds_only_its_own_blocks(fake):
    bridges.install("cupy")
    stuck, other = (fake.new_stream(non_blocking=True) for _ in range(2))
    launch(fake, allocate("numba", KIB), stuck)
    seen = set()
    for _ in range(300):
        fake.finish([work := launch(fake, allocate("numba", KIB), other)])
        seen.add(work.ptr)
    assert len(seen) < 70 and not fake.host_waits


def test_one_stuck_stream_holds_only_its_own_tensors(fake):
    bridges.install()
    stuck, other = (fake.new_stream(non_blocking=True) for _ in range(2))
    first = launch(fake, allocate("torch", MIB), stuck)
    fake.finish([second := launch(fake, allocate("torch", MIB), other)])
    assert address(allocate("torch", MIB)) == second.ptr != first.ptr


def test_small_arrays_need_no_wait_and_few_fences(fake):
    bridges.install()
    for _ in range(1000):
        allocate("cupy", KIB)
        work = launch(fake, allocate("numba", KIB))
    assert not work.done and not fake.host_waits and fake.calls["cuEventRecord"] < 150


@pytest.mark.parametrize("library", ["numba", "cupy", "rmm"])
@pytest.mark.parametrize("nbytes", SIZES)
def test_a_free_in_a_stream_callback_calls_nothing(pool, fake, library, nbytes):
    bridges.install(hold_limit="16MiB" if pool.snapshot().pool != "direct" else None)
    arrays = [allocate("cupy" if pool.snapshot().native_bytes is None else library, nbytes)]
    if bridges.snapshot().native_bytes:
        return  # RMM frees natively, which is as without us.
    address(arrays[0])
    loose().launch_host_func(list.clear, arrays)
    fake.finish()
    assert not arrays and not fake.misuses
    bridges.trim()
    assert reserved() == 0


def test_a_python_callback_can_run_while_rmms_pool_goes_back(fake):
    bridges.install("rmm")
    allocate("numba", MIB)
    ran = threading.Event()
    loose().launch_host_func(threading.Event.set, ran)
    assert bridges.trim() == MIB and ran.is_set() and not fake.misuses


def test_with_per_thread_streams_in_the_bindings_numbas_default_stream_is_that_one():
    script(
        """
        import bridges
        from numba import cuda
        from tests.support import KIB, allocate, launch
        from tests.pool.test_holding import is_reused_early
        bridges.install("cupy")
        array = allocate("numba", KIB)
        ptr = launch(fake, array).ptr
        del array
        assert not is_reused_early(fake, ptr, KIB, "numba")
        """,
        CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM="1",
    )
