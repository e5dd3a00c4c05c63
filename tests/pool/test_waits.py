"""We make the host or a stream wait only where a library would have done so without us."""

from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest
import rmm

import bridges
from bridges._pool.held import WAIT_BLOCKS
from bridges._pool.library import registry
from bridges._pool.turns import NUMBAS_COUNT
from tests.pool.test_holding import rmm_stream
from tests.pool.test_streams import loose
from tests.support import KIB, MIB, address, allocate, launch, peek, script

pytestmark = pytest.mark.fake


def waiting_kernel(fake):
    """It is on a stream that we know nothing of."""
    return fake.run(0, 0, fake.new_stream(non_blocking=True))


@pytest.mark.parametrize("has_left", [True, False])
def test_numbas_free_waits_for_a_stuck_stream_no_sooner_than_without_us(fake, has_left):
    bridges.install("cupy", hold_limit="16MiB")
    stuck = fake.new_stream(non_blocking=True)
    for count in range(1, 3 * NUMBAS_COUNT):
        array = allocate("numba", 20 * MIB)
        kernel = launch(fake, array, stuck)
        (address if has_left else peek)(array)
        del array
        assert count > NUMBAS_COUNT or not kernel.done
        assert bridges.snapshot().held_bytes <= NUMBAS_COUNT * 20 * MIB


def test_a_large_numba_array_goes_back_at_once_as_it_does_without_us(fake):
    bridges.install()
    kernel = launch(fake, allocate("numba", 500 * MIB), fake.new_stream(non_blocking=True))
    assert kernel.done and bridges.snapshot().held_bytes == 0
    kernel = launch(fake, allocate("numba", 100 * MIB))
    assert not kernel.done and bridges.snapshot().held_bytes == 0


def test_one_wait_for_the_device_serves_a_batch_of_arrays_whose_address_has_left(fake):
    bridges.install("cupy")
    batch = WAIT_BLOCKS + -WAIT_BLOCKS % (NUMBAS_COUNT + 1)
    seen = {address(allocate("numba", KIB)) for _ in range(10 * batch)}
    assert fake.calls["cuMemFree"] == 10 and len(seen) == batch
    with loose() as known:
        stuck = fake.run(0, 0, known.ptr)
    for _ in range(2 * WAIT_BLOCKS):
        address(allocate("numba", KIB))
    assert not stuck.done


def test_frees_that_numba_would_have_been_done_with_do_not_bring_a_wait_forward(fake):
    bridges.install()
    for _ in range(5 * (NUMBAS_COUNT + 1)):
        address(allocate("numba", MIB))
    kernel = waiting_kernel(fake)
    for _ in range(NUMBAS_COUNT):
        address(allocate("numba", 10 * MIB))
    assert not kernel.done
    address(allocate("numba", 10 * MIB))
    assert kernel.done


def test_the_users_own_count_of_pending_frees_stands():
    script(
        """
        import bridges
        from tests.support import MIB, address, allocate
        bridges.install(hold_limit="16MiB")
        kernel = fake.run(0, 0, fake.new_stream(non_blocking=True))
        for _ in range(50):
            address(allocate("numba", 4 * MIB))
        assert not kernel.done
        """,
        NUMBA_CUDA_MAX_PENDING_DEALLOCS_COUNT="50",
    )


def test_the_end_of_defer_cleanup_does_not_wait_but_the_next_free_does(fake, cuda):
    bridges.install()
    kernel, last = waiting_kernel(fake), allocate("numba", KIB)
    with cuda.defer_cleanup():
        for _ in range(2 * (NUMBAS_COUNT + 1)):
            address(allocate("numba", 4 * MIB))
    assert not kernel.done
    del last
    assert kernel.done


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("kind", ["mapped_array", "managed_array"])
def test_the_free_of_one_mapped_or_managed_array_does_not_wait(kind, is_late):
    script(f"""
        import bridges
        from numba import cuda
        {is_late} and cuda.current_context()
        bridges.install()
        array = cuda.{kind}(16, "u1")
        kernel = fake.run(0, 0, fake.new_stream(non_blocking=True))
        del array
        assert not kernel.done
    """)


def test_a_large_buffer_of_rmms_goes_back_at_once_from_any_stream(fake):
    bridges.install()
    resource, handle = rmm.mr.get_current_device_resource(), fake.new_stream(non_blocking=True)
    ptr = resource.allocate(1200 * MIB, rmm_stream(handle))
    kernel = fake.run(ptr, 1200 * MIB, handle)
    resource.deallocate(ptr, 1200 * MIB, rmm_stream(handle))
    assert kernel.done and allocate("torch", 1200 * MIB).is_cuda


def test_nothing_waits_for_the_device_while_a_process_group_is_running(fake, monkeypatch):
    bridges.install()
    monkeypatch.setattr(registry["torch"], "may_wait_for_peers", lambda: True)
    kernel = waiting_kernel(fake)
    for nbytes in (300 * MIB, 400 * MIB, 500 * MIB):
        allocate("cupy", nbytes)
    assert not kernel.done


@pytest.mark.parametrize("sets_by", ["a kernel", "a copy"])
@pytest.mark.parametrize("view", ["as_cuda_array", "to_numba", "to_numba of another kind"])
def test_a_kernel_that_sets_a_flag_is_not_queued_behind_one_that_waits_for_it(
    fake, cuda, view, sets_by
):
    bridges.install()
    convert = cuda.as_cuda_array if view == "as_cuda_array" else bridges.to_numba
    flags = convert(allocate("rmm" if "another" in view else "cupy", 64 * KIB))
    fake.finish()
    waits, side = launch(fake, flags), fake.new_stream(non_blocking=True)
    if sets_by == "a kernel":
        launch(fake, flags, side)
    else:
        flags.copy_to_device(np.ones(flags.size, "u1"), cuda.external_stream(side))
    assert waits not in fake.on_stream(side)


def test_nor_is_it_where_the_flag_is_a_cupy_array_in_a_reused_block(fake):
    bridges.install()
    for _ in range(100):
        allocate("cupy", 4)
    waits = launch(fake, flag := allocate("cupy", 4))
    with loose() as side:
        assert waits not in launch(fake, flag, side.ptr).after


def test_a_home_stream_is_not_made_to_wait_for_a_kernel_that_never_had_its_blocks(fake):
    bridges.install()
    with loose() as home:
        arrays = [allocate("cupy", 100 * MIB) for _ in range(5)]
        for place in range(5):
            launch(fake, arrays[place])
        fake.finish()
        later = fake.run(0, 0)
        arrays.clear()
        allocate("cupy", 100 * MIB)
    assert later not in fake.on_stream(home.ptr)


def test_nor_for_the_device_when_a_block_comes_from_another_threads_own_stream(fake):
    def load():
        cupy.cuda.Stream.ptds.use()
        earlier = fake.run(address(allocate("cupy", MIB)), MIB, 2)
        for _ in range(100):
            allocate("cupy", MIB)
        arrays = [allocate("cupy", MIB) for _ in range(100)]
        return earlier, next(array for array in arrays if address(array) == earlier.ptr)

    bridges.install()
    launch(fake, allocate("cupy", 8))
    with ThreadPoolExecutor(1) as thread:
        earlier, array = thread.submit(load).result()
        assert earlier in launch(fake, array).after
    assert not fake.host_waits


def test_large_arrays_whose_address_has_left_stay_within_the_hold_limit(fake):
    bridges.install("cupy", hold_limit="256MiB")
    assert len({address(allocate("numba", 128 * MIB)) for _ in range(20)}) == 2
