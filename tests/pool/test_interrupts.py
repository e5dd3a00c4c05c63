"""Ctrl-C stops a loop that allocates, and costs no memory; interpreted, at most one block."""

import gc
import itertools
import signal
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import cupy
import pytest

import bridges
from tests.support import KIB, LIBRARIES, MIB, POOLS, address, allocate, churn, script

SIGNALS = """
        import gc, random, signal, time, traceback, bridges, cupy, rmm
        from numba import cuda
        from tests.support import MIB, allocate
        cuda.current_context()

        def interrupt(number, frame):
            modules = (each.f_globals["__name__"] for each, _ in traceback.walk_stack(frame))
            # What the fake stands for is compiled, so no handler can run inside it.
            if fake and any(name.startswith(("tests.fake", "torch")) for name in modules):
                signal.setitimer(signal.ITIMER_REAL, 0.0001)
            else:
                raise KeyboardInterrupt

        # Python 3.13 can miss an interrupt in a `try` that has a `while` loop directly inside it
        # (python/cpython#130279), so the loop has a function of its own.
        def until_interrupted(step):
            patience = time.monotonic() + 10
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.0002, 0.002))
            while time.monotonic() < patience:
                step()
            raise SystemExit("an interrupt was swallowed")

        def interrupt_often(step, times):
            step()
            for _ in range(times):
                try:
                    until_interrupted(step)
                except KeyboardInterrupt:
                    pass

        signal.signal(signal.SIGALRM, interrupt)
        rng = random.Random(0)
"""
NOTHING_IS_LOST = """
        gc.collect()
        bridges.trim()
        now = bridges.snapshot()
        assert (now.live_bytes, now.held_bytes, now.reserved_bytes) == (0, 0, 0), now
"""


@pytest.mark.compiled
@pytest.mark.parametrize("name", POOLS)
def test_every_real_signal_stops_the_loop_and_no_memory_is_lost(name):
    script(f"""{SIGNALS}
        bridges.install({name!r}, hold_limit="4MiB")
        for library in ("cupy", "helper", "rmm"):
            for nbytes in (1000, 300_000, 8 * MIB):
                interrupt_often(lambda: allocate(library, nbytes), 20)
    {NOTHING_IS_LOST}""")


@pytest.mark.gpu  # The resources of the fake are written in Python, and would get the interrupt.
@pytest.mark.compiled
def test_so_does_one_that_comes_while_rmm_waits_for_us_to_make_room():
    script(f"""{SIGNALS}
        rmm.set_logging_level(rmm.level_enum.off)
        spare = []
        bridges.install("rmm", limit="64MiB").on_out_of_memory(lambda _: spare.clear())
        gc.freeze()
        interrupt_often(lambda: spare.append(allocate("rmm", 40 * MIB)), 60)
        spare.clear()
    {NOTHING_IS_LOST}""")


@pytest.mark.interpreted
def test_a_signal_in_a_finalizer_that_is_not_compiled_is_not_swallowed_and_the_free_is_made():
    script(f"""{SIGNALS}
        bridges.install("driver")
        for library in ("cupy", "helper"):
            for _ in range(30):
                arrays = [allocate(library, 1000) for _ in range(500)]
                interrupt_often(lambda: arrays and arrays.pop(), 1)
        del arrays
        assert not bridges.current_pool().allocations
    """)


def signal_at(fake, call):
    """Have the driver's next `call` receive SIGINT."""

    def failure(name):
        if name == call:
            fake.failure = None
            signal.raise_signal(signal.SIGINT)

    fake.failure = failure


def run_some_python():
    for _ in range(100):
        pass


@pytest.mark.compiled
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("library", LIBRARIES[:4])
def test_what_a_handler_raises_inside_a_free_is_raised_once_after_it(fake, library, error):
    calls = []

    def handler(number, frame):
        calls.append(error())
        raise calls[-1]

    bridges.install("cupy", hold_limit="1MiB")
    array, before = allocate(library, 2 * MIB), signal.signal(signal.SIGINT, handler)
    with cupy.cuda.Stream(non_blocking=True):
        address(array)  # Now the free has a stream to ask, or to wait for.
    try:
        signal_at(fake, "cuThreadExchangeStreamCaptureMode")
        with pytest.raises(error) as caught:
            del array
            run_some_python()
    finally:
        signal.signal(signal.SIGINT, before)
    assert calls == [caught.value]
    bridges.trim()
    assert bridges.snapshot().reserved_bytes == 0


@pytest.mark.compiled
def test_ctrl_c_inside_rmms_callback_is_still_ctrl_c(fake):
    bridges.install("direct")
    signal_at(fake, "cuMemAlloc")
    with pytest.raises(KeyboardInterrupt):
        allocate("rmm", MIB)
        run_some_python()
    gc.collect()
    assert bridges.snapshot().reserved_bytes == 0


def test_an_error_in_a_users_give_is_not_taken_for_an_interrupt(fake):
    class Failing(bridges.Pool):
        def _take(self, nbytes, device, stream):
            return fake.allocate(nbytes), None

        def _give(self, ptr, nbytes, handle, device):
            fake.free(ptr)
            raise OSError("its own failure")

    pool = bridges.install(Failing(), hold_limit=0)
    pool.allocate(KIB).release()
    run_some_python()
    assert pool.snapshot().live_bytes == 0


def trace_our_lines(on_line):
    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith("bridges"):
            return None
        if frame.f_code.co_name == "__del__":  # Python discards what is raised in one.
            return None
        if event == "line":
            on_line(frame)
        return trace

    sys.settrace(trace)


@pytest.mark.interpreted
@pytest.mark.parametrize("name", ["cupy", "direct"])
def test_an_interrupt_at_any_line_loses_at_most_one_block(fake, name):
    def churn_in_a_new_pool(on_line):
        pool = bridges.CupyPool(cupy.cuda.MemoryPool()) if name == "cupy" else bridges.DirectPool()
        bridges.install(pool, hold_limit="1MiB", libraries=[]).snapshot()
        trace_our_lines(on_line)
        try:
            churn(pool, fake)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        return pool

    visits, steps = defaultdict(list), itertools.count()
    churn_in_a_new_pool(lambda frame: visits[frame.f_code, frame.f_lineno].append(next(steps)))
    assert len(visits) > 300
    taken_at_first = set(fake.cards[0].taken)
    # Each line is interrupted at its first visits, at one in the middle and at its last.
    for step in {
        s for each in visits.values() for s in (*each[:2], each[len(each) // 2], each[-1])
    }:
        slabs_before, steps = len(fake.cards[0].taken), itertools.count()

        def interrupt(_, step=step, steps=steps):
            if next(steps) == step:
                raise KeyboardInterrupt  # This also ends the tracing.

        pool = churn_in_a_new_pool(interrupt)
        with ThreadPoolExecutor(1) as other_thread:  # It would hang on a lock that was left taken.
            other_thread.submit(churn, pool, fake).result(30)
        now = pool.snapshot()
        assert now.held_bytes == 0
        assert now.live_bytes - now.native_bytes == sum(block.nbytes for block in now.blocks)
        assert len(fake.cards[0].taken) <= slabs_before + 1
        for block in list(pool.allocations.values()):
            block.release()
    bridges.uninstall()
    for lost in fake.cards[0].taken.keys() - taken_at_first if name == "direct" else ():
        fake.free(lost)
