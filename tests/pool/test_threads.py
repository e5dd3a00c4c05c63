"""Allocations and finalizers in any thread, and at any moment."""

import contextlib
import itertools
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import bridges
from tests.support import (
    KIB,
    MIB,
    NUMBA,
    address,
    allocate,
    churn,
    contents,
    fill,
    on_device,
    script,
)


@pytest.fixture(params=["untraced", "traced"])
def tracer(request):
    """As a debugger does, a line tracer lets threads switch where CPython alone never would."""
    rng = random.Random(0)

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith("bridges"):
            return None
        if rng.random() < 0.05:
            time.sleep(0)
        return trace

    threading.settrace(trace if request.param == "traced" else None)
    yield
    threading.settrace(None)


def test_threads_free_each_others_arrays(pool, cuda, tracer):
    bridges.install(hold_limit="1MiB")
    shared = []

    def work(seed):
        rng = random.Random(seed)
        for _ in range(150):
            nbytes, value = rng.choice([KIB, 64 * KIB]), rng.randrange(256)
            array = allocate(rng.choice(["numba", "helper", "cupy"]), nbytes)
            fill(array, value, nbytes)
            shared.append((array, nbytes, value))
            if len(shared) > 20:
                array, nbytes, value = shared.pop(0)
                assert contents(array, nbytes) == {value}

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with bridges.track() as tracker:
            with ThreadPoolExecutor(6) as threads:
                list(threads.map(work, range(6)))
            assert bridges.snapshot().live_bytes == sum(nbytes for _, nbytes, _ in shared)
            shared.clear()
    finally:
        sys.setswitchinterval(interval)
    assert tracker.survivors == ()
    bridges.trim()
    now = bridges.snapshot()
    assert (now.live_bytes, now.held_bytes, now.reserved_bytes) == (0, 0, 0)


def test_a_release_does_not_wait_for_the_lock(caching_pool):
    bridges.install(hold_limit="1MiB")
    block = caching_pool.allocate(2 * MIB)

    def release_in_another_thread():
        thread = threading.Thread(target=block.release)
        thread.start()
        thread.join(30)
        assert not thread.is_alive()

    on_device(caching_pool).locked(release_in_another_thread)
    assert not caching_pool.allocations, "the lock's holder did not empty the queue"


def test_threads_that_release_one_block_at_once_free_it_once(pool, tracer):
    blocks = [pool.allocate(KIB) for _ in range(200)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: [block.release() for block in blocks], range(4)))
    fresh = [pool.allocate(KIB) for _ in range(400)]
    assert len({block.ptr for block in fresh}) * KIB == pool.snapshot().live_bytes == 400 * KIB
    for block in fresh:
        block.release()


def at_each_point(action):
    """Call `action` in our code wherever CPython may run a signal handler or the collector."""

    def hook(frame, event, _):
        if event in ("call", "c_return") and frame.f_globals.get("__name__", "").startswith(
            "bridges"
        ):
            action()

    sys.setprofile(hook)


@pytest.mark.interpreted
@pytest.mark.parametrize("also_allocate", [False, True])
def test_finalizers_may_run_in_the_middle_of_anything(pool, fake, also_allocate):
    bridges.install(hold_limit="1MiB")
    victims = [allocate("helper", nbytes) for nbytes in (KIB, 64 * KIB, 2 * MIB) * 100]
    stream = fake.new_stream(non_blocking=True)
    while victims:
        counter = itertools.count(len(victims))

        def drop_one(counter=counter):
            if victims and next(counter) % 11 == 0:
                fake.run(address(victims[-1]), victims[-1].size, stream)
                victims.pop()
                if also_allocate:
                    assert not fake.races(address(allocate("helper", KIB)), KIB)

        at_each_point(drop_one)
        try:
            churn(pool, fake)
        finally:
            sys.setprofile(None)
    pool.trim()
    now = bridges.snapshot()
    assert (now.live_bytes, now.held_bytes, now.reserved_bytes) == (0, 0, 0)


def test_a_finalizer_may_allocate_while_its_thread_holds_the_lock(pool):
    blocks = on_device(pool).locked(lambda: [pool.allocate(KIB), pool.allocate(KIB)])
    assert sorted(pool.allocations) == sorted(block.ptr for block in blocks)
    for block in blocks:
        block.release()


@pytest.mark.parametrize("second", ["driver", None])
def test_a_new_thread_may_change_the_pool_or_uninstall_it(cuda, second):
    from_before = allocate("numba", MIB)
    bridges.install("cupy")
    array = allocate("numba", MIB)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: bridges.install(second) if second else bridges.uninstall()).result()
    del from_before
    later = allocate("numba", MIB)
    now = bridges.snapshot()
    assert (now.pool, now.live_bytes) == (second, MIB if second else 0)
    assert address(later) != address(array)


def test_a_failure_at_any_call_of_uninstall_leaves_it_done_or_undone(cuda, fake):
    outcomes = set()
    for number in itertools.count():
        pool, calls = bridges.install("cupy", limit="1GiB"), itertools.count()
        allocate("numba", MIB)
        cuda.mapped_array(1)  # Its free is queued, and is made as Numba gets its manager back.

        def fail(name, calls=calls, number=number):
            return 999 * ("Ctx" not in name and next(calls) == number)

        fake.failure = fail
        with contextlib.suppress(Exception):
            bridges.uninstall()
        fake.failure = None
        now = bridges.snapshot()
        attached = {now.libraries[name].shared for name in (NUMBA, "cupy", "rmm", "cuda.core")}
        assert attached == {bridges.current_pool() is pool}
        assert now.limit_bytes == (1024 * MIB if now.pool else None)
        outcomes |= attached
        if next(calls) <= number:
            break
    assert outcomes == {True, False}


def test_threads_that_install_at_once_build_on_each_other():
    script("""
        import sys, threading, bridges, cupy, rmm
        before, pools, start = cupy.cuda.get_allocator(), [], threading.Barrier(2)
        def install(**options):
            start.wait()
            pools.append(bridges.install(**options))
        sys.setswitchinterval(1e-6)
        options = {"limit": "1GiB"}, {"hold_limit": "1MiB"}
        threads = [threading.Thread(target=install, kwargs=each) for each in options]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert pools[0] is pools[1] and pools[0].snapshot().limit_bytes == 1 << 30
        bridges.uninstall()
        assert cupy.cuda.get_allocator() == before
    """)


def test_a_trim_that_an_uninstall_overtakes_leaves_rmm_alone(monkeypatch):
    import rmm

    from bridges._libraries.rmm import library

    def overtaken(pool):
        monkeypatch.undo()
        bridges.uninstall()
        return library._native_resource(pool)

    before, pool = rmm.mr.get_per_device_resource(0), bridges.install("rmm")
    allocate("numba", MIB)
    monkeypatch.setattr(library, "_native_resource", overtaken)
    pool.trim()
    assert bridges.current_pool() is None and rmm.mr.get_per_device_resource(0) is before
