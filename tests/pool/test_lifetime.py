"""Resets, fork and exit, each under live arrays, slices and cycles."""

import pytest

from tests.support import POOLS, script

LITTER = """
    import gc, os, sys, bridges, cupy, rmm
    from numba import cuda
    from tests.support import LIBRARIES, address, allocate, contents, fill
    cuda.current_context()
    pool = bridges.install({name!r})

    def twenty(value, libraries=LIBRARIES):
        arrays = [allocate(libraries[index % len(libraries)], 4096) for index in range(20)]
        for array in arrays:
            fill(array, value, 4096)
        return arrays

    twenty(0)
    old = twenty(1)
    cycle = [old[0][8:], bridges.to_numba(old[2])[8:], bridges.to_cupy(old[3])]
    cycle += cycle, cuda.pinned_array(9)
"""


@pytest.fixture(params=POOLS)
def after_litter(request):
    return lambda code: script(LITTER.format(name=request.param) + code)


def test_exit_is_silent(after_litter):
    assert after_litter("""
    import atexit, threading
    atexit.register(lambda: print(len(twenty(2))))
    threading.Thread(target=lambda held=twenty(3): threading.Event().wait(), daemon=True).start()
    """) == "20\n"  # fmt: skip


def test_a_context_reset_harms_neither_old_arrays_nor_new(after_litter):
    after_litter("""
    cuda.current_context().reset()
    new = twenty(2)
    assert all(contents(array, 4096) == {1} for array in old)
    del old, cycle
    gc.collect()
    bridges.trim()
    newer = twenty(3)
    assert all(contents(array, 4096) == {2} for array in new)
    """)


def test_work_goes_on_after_close(after_litter):
    after_litter("""
    cuda.close()
    cuda.current_context()
    ours = "numba", "helper", "cupy", "rmm"
    new = twenty(2, ours)
    del old, cycle
    gc.collect()
    bridges.trim()
    newer = twenty(3, ours)
    assert len({address(array) for array in new + newer}) == 40
    assert all(contents(array, 4096) == {2} for array in new)
    assert cuda.pinned_array(9).fill(1) is None
    assert not fake or not fake.misuses, fake.misuses
    """)


def test_after_close_a_users_rmm_pool_gives_a_clear_error():
    script("""
        import pytest, rmm, bridges
        from numba import cuda
        rmm.reinitialize(pool_allocator=True, initial_pool_size=1 << 20)
        bridges.install()
        old = cuda.device_array(8)
        cuda.close()
        with pytest.raises(bridges.BridgesError, match=r"cuda.close.. destroyed.*reinitialize"):
            cuda.device_array(8)
        rmm.reinitialize(pool_allocator=True, initial_pool_size=1 << 20)
        assert cuda.to_device([1, 2]).copy_to_host().sum() == 3
    """)


def test_a_forked_child_frees_nothing_and_cannot_allocate(after_litter):
    after_litter("""
    import warnings, pytest
    warnings.simplefilter("ignore", DeprecationWarning)
    natives = old[3::5], old[4::5]  # RMM and cuda.core free their own objects in C++
    bridges._base.leak.leak(natives)
    if not (child := os.fork()):
        for library in ("helper", "cupy"):
            with pytest.raises(RuntimeError, match="fork.*spawn"):
                allocate(library, 4096)
        del old, cycle
        gc.collect()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert all(contents(array, 4096) == {1} for array in old)
    """)


@pytest.mark.fake
def test_a_fork_beside_a_loader_thread_calls_no_driver_in_the_child():
    script("""
        import os, warnings, bridges, cupy
        from concurrent.futures import ThreadPoolExecutor
        warnings.simplefilter("ignore", DeprecationWarning)
        bridges.install()
        with ThreadPoolExecutor(1) as loader:
            loader.submit(cupy.cuda.Stream(non_blocking=True).use).result()
            fake.calls.clear()
            if not (child := os.fork()):
                os._exit(len(fake.calls))
            assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.parametrize("name", ["cupy", "direct"])
def test_old_arrays_of_every_age_cannot_free_new_ones_after_close(name):
    script(f"""
        import gc, bridges, cupy, rmm
        from numba import cuda
        from tests.support import address, allocate, contents, fill
        cuda.current_context()
        old = [allocate(library, 1 << 21) for library in ("numba", "cupy")]
        bridges.install({name!r})
        old += [allocate("rmm", 1 << 21) for _ in range(3)]
        cuda.close()
        cuda.current_context()
        new = [allocate("rmm", 1 << 21) for _ in range(8)]
        del old
        gc.collect()
        bridges.install()
        cupy.get_default_memory_pool().free_all_blocks()
        new += [allocate("numba", 1 << 21) for _ in range(8)]
        for value, array in enumerate(new):
            fill(array, value, 4096)
        assert [contents(array, 4096) for array in new] == [{{value}} for value in range(16)]
    """)


def test_a_buffer_of_an_earlier_rmm_pool_frees_nothing_after_close():
    script("""
        import gc, bridges, rmm
        from numba import cuda
        from tests.support import MIB, allocate, contents, fill
        bridges.install("rmm")
        cuda.current_context()
        old = allocate("rmm", 2 * MIB)
        bridges.install("direct")
        gc.collect()
        cuda.close()
        cuda.current_context()
        new = [allocate("numba", 2 * MIB) for _ in range(8)]
        del old
        bridges.uninstall()
        gc.collect()
        for value, array in enumerate(new):
            fill(array, value, 4096)
        assert [contents(array, 4096) for array in new] == [{value} for value in range(8)]
    """)


@pytest.mark.parametrize(
    "call",
    [
        "memory.memset(ptr, 0, 8)",
        "memory.memcpy(ptr, ptr + 8, 8)",
        pytest.param("graphs.GraphPool().trim()", marks=pytest.mark.gpu),
    ],
)
def test_a_pool_works_after_a_close_that_followed_a_call_with_no_pool(call):
    script(f"""
        import bridges
        from numba import cuda
        from tests.support import address, allocate, contents, fill
        array = allocate("numba", 16)
        ptr = address(array)
        bridges.{call}
        del array
        cuda.close()
        bridges.install("direct")
        array = allocate("numba", 16)
        fill(array, 7, 16)
        assert contents(array, 16) == {{7}}
    """)


@pytest.mark.parametrize("make", ["cupy.cuda.Stream(non_blocking=True)", "torch.cuda.Stream()"])
def test_a_stream_from_before_close_is_never_touched(make):
    """The driver does not check a stream's handle, and may crash on one that is gone."""
    script(f"""
        import os, bridges, {make.split(".")[0]}
        from numba import cuda
        from bridges._pool.streams import streams_of
        from tests.support import FAKE, allocate
        bridges.install("cupy")
        cuda.current_context()
        old = {make}
        cuda.close()
        cuda.current_context()
        allocate("numba", 8)
        assert streams_of[0].become_idle(search=True)
        assert not (FAKE and tests.fake.activate().misuses)
        os._exit(0)  # Its own library would touch it at exit.
    """)


def test_exit_is_silent_when_a_traceback_keeps_our_modules():
    script("""
        import sys, builtins, bridges, cupy
        early = cupy.ndarray(8)
        bridges.install("cupy")
        builtins.kept = dict(sys.modules), bridges.device_array(8), bridges.to_numba(early)
        sys.modules["cupy"].kept = builtins.kept
    """)


@pytest.mark.parametrize("library", ["numba", "cupy"])
def test_close_before_the_pool_has_been_used(library):
    script(f"""
        import bridges, cupy
        from numba import cuda
        from tests.support import address, allocate
        cuda.current_context()
        old = allocate({library!r}, 1 << 21)
        bridges.install("cupy")
        cuda.close()
        new = allocate("numba", 1 << 21)
        del old
        bridges.install()
        assert address(allocate("numba", 1 << 21)) != address(new)
    """)


def test_an_exit_handler_from_before_install_still_reuses_memory():
    printed = script("""
        import atexit
        def save():
            from tests.support import MIB, address, allocate
            print(len({address(allocate("cupy", 100 * MIB)) for _ in range(40)}))
        atexit.register(save)
        import bridges, cupy
        bridges.install("cupy")
        kept = cupy.ndarray(100, "u1")
    """)
    assert printed == "1\n"
