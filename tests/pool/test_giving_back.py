"""`trim(keep=)`, the other libraries' caches, and `release_after`."""

import datetime
import itertools
import threading
import time

import cupy
import pytest

import bridges
from bridges._base.sizes import parse_seconds
from bridges._pool import release
from tests.support import MIB, POOLS, allocate, script


def reserved():
    return bridges.snapshot().reserved_bytes


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


def our_threads():
    return [thread for thread in threading.enumerate() if "bridges" in thread.name]


@pytest.mark.parametrize("keep", [64 * MIB, "64 MiB", "64mib"])
def test_trim_keeps_what_it_is_told_to(caching_pool, keep):
    allocate("cupy", 256 * MIB)
    assert bridges.trim(keep=keep) == 192 * MIB and reserved() == 64 * MIB
    allocate("cupy", 64 * MIB)
    assert caching_pool.trim("1GiB") == 0 and reserved() == 64 * MIB
    assert caching_pool.trim() == 64 * MIB


@pytest.mark.parametrize("name", ["cupy", "rmm", "torch", "driver"])
def test_trim_keeps_it_beside_an_earlier_pool_that_still_has_an_array(name):
    bridges.install(name)
    earlier = allocate("numba", 64 * MIB)
    bridges.uninstall()
    bridges.install(name)
    before = reserved()
    allocate("cupy", 256 * MIB)
    assert bridges.trim(keep="64MiB") == 192 * MIB and reserved() == before + 64 * MIB
    del earlier


@pytest.mark.parametrize(
    ("keep", "error"), [(-1, ValueError), ("8", ValueError), (None, TypeError)]
)
def test_a_bad_amount_to_keep_trims_nothing(keep, error):
    pool = bridges.install("cupy")
    allocate("numba", 8 * MIB)
    for trim in (bridges.trim, pool.trim):
        with pytest.raises(error, match="keep"):
            trim(keep=keep)
    assert reserved() == 8 * MIB


@pytest.mark.parametrize("name", [None, *POOLS])
def test_trim_empties_the_other_libraries_caches(name):
    import torch

    early = allocate("cupy", 40 * MIB)
    name and bridges.install(name)
    before = torch.cuda.memory_reserved()
    allocate("torch", 100 * MIB)
    del early
    assert bridges.trim() >= 140 * MIB - before
    assert torch.cuda.memory_reserved() <= before
    assert cupy.get_default_memory_pool().total_bytes() == 0


@pytest.mark.gpu
def test_trim_drops_fft_plans():
    bridges.install()
    cupy.fft.fft(cupy.ones((64, 10007), "c8"))
    assert cupy.fft.config.get_plan_cache().get_curr_size() == 1
    bridges.trim()
    assert cupy.fft.config.get_plan_cache().get_curr_size() == 0 == reserved()


def test_a_callback_can_be_removed(pool):
    bridges.install(limit="64MiB")
    kept, calls = allocate("numba", 40 * MIB), []
    pool.on_out_of_memory(calls.append)
    pool.remove_callback(calls.append)
    with pytest.raises(MemoryError):
        allocate("numba", 40 * MIB)
    with pytest.raises(ValueError, match="not an out-of-memory callback"):
        pool.remove_callback(calls.append)
    assert not calls and kept.size


def test_idle_memory_goes_back_by_itself_and_so_does_what_is_freed_later(caching_pool):
    bridges.install(release_after=0.02)
    allocate("numba", 200 * MIB), allocate("cupy", MIB)
    assert eventually(lambda: reserved() == 0)
    array = allocate("numba", 64 * MIB)
    time.sleep(0.1)
    assert reserved() >= 64 * MIB
    del array
    assert eventually(lambda: reserved() == 0)
    bridges.install(release_after=None)
    assert eventually(lambda: not our_threads())


def test_what_is_freed_during_a_release_goes_back_too(caching_pool, monkeypatch):
    arrays = [allocate("numba", 64 * MIB)]
    monkeypatch.setattr(release, "give_back_idle_in_libraries", lambda _: arrays.clear())
    bridges.install(release_after=0.02)
    assert eventually(lambda: reserved() == 0)


@pytest.fixture
def let_time_pass(monkeypatch):
    """A function that moves the thread's clock on by 6 ms, and waits until it has looked."""
    clock = type("Clock", (), {"now": 0.0, "monotonic": lambda self: self.now})()
    looks = threading.Semaphore(0)
    monkeypatch.setattr(release, "time", clock)
    look = release._look
    monkeypatch.setattr(release, "_look", lambda *a: (look(*a), looks.release()))

    def step():
        with release.in_background:
            clock.now += 0.006
            while looks.acquire(False):
                pass
        assert looks.acquire(timeout=20)

    return step


def test_releases_stop_once_nothing_more_can_go(caching_pool, let_time_pass, monkeypatch):
    releases, kept = [], allocate("numba", MIB)
    monkeypatch.setattr(release, "give_back_idle_in_libraries", releases.append)
    allocate("numba", 64 * MIB)
    bridges.install(release_after=0.01)
    for _ in range(20):
        let_time_pass()
    assert 1 <= releases.count(0) <= 4 and reserved() >= kept.size


def test_a_program_that_wakes_during_a_release_must_rest_again(let_time_pass, monkeypatch):
    def wake(device):
        if device == 0:  # An earlier test may have started another GPU.
            allocate("numba", MIB)
            moments.append(release.time.monotonic())

    moments = []
    monkeypatch.setattr(release, "give_back_idle_in_libraries", wake)
    bridges.install("cupy", release_after=0.01).snapshot()
    for _ in range(20):
        let_time_pass()
    assert min(later - earlier for earlier, later in itertools.pairwise(moments[:])) >= 0.01


@pytest.mark.parametrize("idle_neighbour", [False, pytest.param(True, marks=pytest.mark.fake)])
@pytest.mark.parametrize("name", ["cupy", "torch", "rmm"])
def test_nothing_goes_back_while_anyone_allocates_from_the_source(
    let_time_pass, name, idle_neighbour
):
    pool = bridges.install(name, release_after=0.01)
    if idle_neighbour:
        pool.snapshot(1)  # The pool now has a second GPU, on which nothing is allocated.
    allocate("numba", 200 * MIB)
    for _ in range(10):
        allocate(name, 100 * MIB)
        let_time_pass()
    assert reserved() >= 200 * MIB
    for _ in range(3):
        let_time_pass()
    assert eventually(lambda: reserved() == 0)


def test_nothing_goes_back_while_another_of_the_pools_gpus_is_busy(fake, let_time_pass):
    pool = bridges.install("torch", release_after=0.01)
    pool.snapshot(1)
    allocate("numba", 200 * MIB)
    fake.run(0, 0)
    for _ in range(4):
        let_time_pass()
    assert reserved() == 200 * MIB
    fake.finish()
    assert eventually(lambda: reserved() == 0)


def test_nothing_goes_back_during_a_capture_or_while_the_gpu_is_busy(fake):
    bridges.install("cupy", release_after=0.01)
    stream = cupy.cuda.Stream(non_blocking=True)
    work = fake.run(0, 0)
    allocate("numba", 200 * MIB)
    time.sleep(0.1)
    stream.begin_capture()
    assert not work.done
    fake.finish()
    time.sleep(0.1)
    assert reserved() == 200 * MIB and stream.end_capture()
    assert eventually(lambda: reserved() == 0)


@pytest.mark.parametrize("library", ["numba", "torch"])
def test_the_thread_starts_at_the_first_allocation_and_exit_is_silent(library):
    script(f"""
        import threading, time, bridges, cupy, torch
        from tests.support import MIB, allocate
        bridges.install(release_after="20 ms")
        assert threading.active_count() == 1
        allocate({library!r}, 200 * MIB)
        deadline = time.monotonic() + 20
        while torch.cuda.memory_reserved() or cupy.get_default_memory_pool().total_bytes():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        allocate({library!r}, 200 * MIB)
    """)


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        (30, 30),
        (0.5, 0.5),
        ("30", 30),
        ("30s", 30),
        (" 5 Min", 300),
        (datetime.timedelta(1), 86400),
    ],
)
def test_times_as_people_type_them(given, seconds):
    assert parse_seconds(given, "release_after") == seconds


@pytest.mark.parametrize("given", [0, -1, float("nan"), float("inf"), True, "soon", "5 GB", [3]])
def test_a_bad_time_changes_nothing(given):
    pool = bridges.install("cupy")
    with pytest.raises((TypeError, ValueError), match="release_after.*None for never"):
        bridges.install("driver", release_after=given)
    assert bridges.current_pool() is pool


def test_a_cache_from_before_install_goes_back_without_an_allocation_of_ours():
    allocate("cupy", 200 * MIB)
    bridges.install("cupy", release_after=0.02)
    unpatched = cupy.cuda.MemoryPool.total_bytes.__wrapped__
    assert eventually(lambda: unpatched(cupy.get_default_memory_pool()) == 0)


def test_what_a_graph_kept_goes_back_after_the_graph(fake):
    bridges.install("cupy", release_after=0.02)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        allocate("cupy", 200 * MIB)
        graph = stream.end_capture()
    allocate("cupy", 100 * MIB)
    fake.finish()
    assert eventually(lambda: fake.finish() or reserved() == 200 * MIB)
    del graph
    assert eventually(lambda: fake.finish() or reserved() == 0)
