"""Random programs on the fake driver, with a failure injected at any of its calls."""

import contextlib
import itertools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import bridges
from tests.support import KIB, MIB, POOLS, address, allocate, numba_cuda

# Without these no context can be made current again, and nothing is left to test.
NEVER_FAIL = {"cuCtxPopCurrent", "cuCtxGetCurrent", "cuCtxGetDevice"}
failures = st.none() | st.tuples(st.integers(0, 12), st.sampled_from([2, 999]))


class Program(RuleBasedStateMachine):
    def __init__(self, fake, name):
        super().__init__()
        self.fake, self.arrays, self.pauses = fake, [], []
        self.pool = bridges.install(name, limit="24MiB", hold_limit="4MiB")
        self.streams = [0, fake.new_stream(), fake.new_stream(non_blocking=True)]
        for device in (0, 1):
            self.pool.snapshot(device)

    @contextlib.contextmanager
    def failing(self, failure):
        calls = itertools.count()

        def inject(name):
            if name not in NEVER_FAIL and next(calls) == failure[0]:
                return failure[1]

        self.fake.failure = failure and inject
        try:
            yield
        finally:
            self.fake.failure = None

    @rule(
        library=st.sampled_from(["helper", "cupy", "cuda.core"]),
        nbytes=st.sampled_from([1, 100 * KIB, 300 * KIB, 2 * MIB, 7 * MIB]),
        device=st.integers(0, 1),
        failure=failures,
    )
    def allocate(self, library, nbytes, device, failure):
        self.fake.select(device)
        with self.failing(failure), contextlib.suppress(bridges.BridgesError, MemoryError):
            array = allocate(library, nbytes)
            assert not self.fake.races(address(array), nbytes), "early reuse"
            assert self.fake.cards[device].around(address(array)), "not this device's memory"
            self.arrays.append((array, nbytes, device))

    @precondition(lambda self: self.arrays)
    @rule(index=st.integers(0, 99), stream=st.none() | st.integers(0, 2), failure=failures)
    def drop(self, index, stream, failure):
        array, nbytes, device = self.arrays.pop(index % len(self.arrays))
        if stream is not None:
            self.fake.select(device)
            self.fake.run(address(array), nbytes, self.streams[stream])
        self.fake.select(index % 2)
        with self.failing(failure):
            del array

    @rule(count=st.integers(1, 5))
    def finish_some_work(self, count):
        self.fake.finish([work for work in self.fake.work if not work.done][:count])

    @rule(failure=failures)
    def trim(self, failure):
        with self.failing(failure), contextlib.suppress(bridges.BridgesError, MemoryError):
            self.pool.trim()

    @rule()
    def toggle_defer_cleanup(self):
        if self.pauses:
            self.pauses.pop().close()
        else:
            self.pauses.append(contextlib.ExitStack())
            self.pauses[0].enter_context(numba_cuda().defer_cleanup())

    @invariant()
    def blocks_do_not_overlap_and_counters_balance(self):
        spans = sorted((address(array), nbytes) for array, nbytes, _ in self.arrays)
        assert all(ptr + nbytes <= after for (ptr, nbytes), (after, _) in itertools.pairwise(spans))
        assert sorted(self.pool.allocations) == [ptr for ptr, _ in spans]
        for device in (0, 1):
            now = self.pool.snapshot(device)
            ours = sum(nbytes for _, nbytes, where in self.arrays if where == device)
            assert now.live_bytes - now.native_bytes == ours
            assert ours + now.held_bytes <= now.reserved_bytes
        assert not self.fake.misuses

    def teardown(self):
        for pause in self.pauses:
            pause.close()
        self.arrays.clear()
        self.pool.trim()
        left = [self.pool.snapshot(device) for device in (0, 1)]
        self.fake.select(0)
        bridges.uninstall()
        assert all(
            (now.held_bytes, now.live_bytes, now.reserved_bytes) == (0, 0, 0) for now in left
        )


@pytest.mark.parametrize("name", POOLS)
def test_random_programs(fake, name):
    run_state_machine_as_test(
        lambda: Program(fake, name), settings=settings(max_examples=60, stateful_step_count=50)
    )
