"""Finalizers in any thread and at any moment, and KeyboardInterrupt at any point."""

import gc
import itertools
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import bridges
from tests.support import KIB, MIB, address, allocate, contents, fill


def test_threads_free_each_others_arrays(pool, cuda):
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
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(work, range(6)))
    finally:
        sys.setswitchinterval(interval)
    shared.clear()
    bridges.trim()
    now = bridges.snapshot()
    assert (now.live_bytes, now.held_bytes, now.reserved_bytes) == (0, 0, 0)


def test_a_release_does_not_wait_for_the_lock(caching_pool):
    bridges.install(hold_limit="1MiB")
    block = caching_pool.allocate(2 * MIB)
    with caching_pool._lanes[0].holding._lock:
        thread = threading.Thread(target=block.release)
        thread.start()
        thread.join(30)
        assert not thread.is_alive() and not caching_pool.allocations


def at_each_point(action):
    """Call `action` in our code wherever CPython may run a signal handler or the collector."""

    def hook(frame, event, _):
        if event in ("call", "c_return") and frame.f_globals.get("__name__", "").startswith(
            "bridges"
        ):
            action()

    sys.setprofile(hook)


def churn(pool, fake):
    for nbytes in (KIB, 64 * KIB, 64 * KIB, 2 * MIB, 64 * KIB):
        block = pool.allocate(nbytes)
        assert not fake.races(block.ptr, nbytes)
        fake.run(block.ptr, nbytes, fake.new_stream(non_blocking=True))
        block.release()
    pool.trim()


def test_finalizers_may_run_in_the_middle_of_anything(pool, fake):
    bridges.install(hold_limit="1MiB")
    victims = [allocate("helper", nbytes) for nbytes in (KIB, 64 * KIB, 2 * MIB) * 100]
    stream = fake.new_stream(non_blocking=True)
    while victims:
        counter = itertools.count(len(victims))

        def drop_one(counter=counter):
            if victims and next(counter) % 11 == 0:
                fake.run(address(victims[-1]), victims[-1].size, stream)
                victims.pop()

        at_each_point(drop_one)
        try:
            churn(pool, fake)
        finally:
            sys.setprofile(None)
    pool.trim()
    now = bridges.snapshot()
    assert (now.live_bytes, now.held_bytes, now.reserved_bytes) == (0, 0, 0)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", ["cupy", "direct"])
def test_a_keyboard_interrupt_at_any_point_leaves_the_pool_usable(fake, name):
    for point in itertools.count():
        pool = bridges.install(type(bridges.install(name))(), hold_limit="1MiB")
        pool.snapshot()
        counter = itertools.count()

        def interrupt(counter=counter, point=point):
            if next(counter) == point:
                raise KeyboardInterrupt

        at_each_point(interrupt)
        try:
            churn(pool, fake)
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        with ThreadPoolExecutor(1) as other_thread:  # which would hang on a lock left taken
            other_thread.submit(churn, pool, fake).result(30)
        now = pool.snapshot()
        assert now.held_bytes == 0 and now.live_bytes == sum(block.nbytes for block in now.blocks)
        for block in list(pool.allocations.values()):
            block.release()
        if next(counter) <= point:
            break
    assert point > 100
    bridges.uninstall()
    del pool, block
    gc.collect()
