"""Random programs on the fake driver, with a failure injected at any of its calls."""

import collections
import contextlib
import itertools

import cupy
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import bridges
from tests.support import KIB, MIB, POOLS, address, allocate, launch, numba_cuda, peek

# Without these no context can be made current again, and nothing is left to test.
NEVER_FAIL = {"cuCtxPopCurrent", "cuCtxGetCurrent", "cuCtxGetDevice"}
STREAMS = st.integers(0, 2)
failures = st.none() | st.tuples(st.integers(0, 12), st.sampled_from([2, 999]))


class Program(RuleBasedStateMachine):
    def __init__(self, fake, name):
        super().__init__()
        self.fake, self.arrays, self.pauses = fake, [], []
        # Under this tight a limit, work that is only guessed at may be reused under, as in CuPy.
        self.guessed, self.uses = set(), collections.defaultdict(set)
        self.pool = bridges.install(name, limit="24MiB", hold_limit="4MiB")
        self.streams = {}
        for device in (1, 0):
            fake.select(device)
            self.pool.snapshot(device)
            made = [cupy.cuda.Stream(non_blocking=each) for each in (False, True)]
            self.streams[device] = [cupy.cuda.Stream.null, *made]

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
        stream=STREAMS,
        failure=failures,
    )
    def allocate(self, library, nbytes, device, stream, failure):
        self.fake.select(device)
        stream = self.streams[device][stream if library == "cupy" else 0]
        with stream, self.failing(failure), contextlib.suppress(bridges.BridgesError, MemoryError):
            array = allocate(library, nbytes)
            self.fake.failure = None
            races = self.fake.races(
                peek(array), nbytes, None if library == "helper" else stream.ptr
            )
            assert not [work for work in races if work not in self.guessed], "early reuse"
            assert self.fake.cards[device].around(peek(array)), "not this device's memory"
            self.arrays.append((array, nbytes, device))

    @precondition(lambda self: self.arrays)
    @rule(index=st.integers(0, 99), stream=STREAMS, by_numba=st.booleans())
    def use(self, index, stream, by_numba):
        array, nbytes, device = self.arrays[index % len(self.arrays)]
        self.fake.select(device)
        stream = self.streams[device][stream]
        if by_numba:
            view = bridges.device_array_from_ptr(peek(array), nbytes, "u1")
            earlier = (
                set(self.fake.races(peek(array), nbytes)) - self.uses[id(array)] - self.guessed
            )
            work = launch(self.fake, view, stream.ptr)
            assert all(each.done for each in earlier - work.after), "the last owner comes later"
        else:
            with stream:
                work = self.fake.run(address(array), nbytes, stream.ptr)
            if not hasattr(array, "gpu_data"):
                self.guessed.add(work)
        self.uses[id(array)].add(work)

    @precondition(lambda self: self.arrays)
    @rule(index=st.integers(0, 99), failure=failures)
    def drop(self, index, failure):
        array, _, _ = self.arrays.pop(index % len(self.arrays))
        self.uses.pop(id(array), None)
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
        spans = sorted((peek(array), nbytes) for array, nbytes, _ in self.arrays)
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
        assert [(now.held_bytes, now.live_bytes, now.reserved_bytes) for now in left] == [
            (0, 0, 0)
        ] * 2


@pytest.mark.parametrize("name", POOLS)
def test_random_programs(fake, name):
    run_state_machine_as_test(
        lambda: Program(fake, name),
        settings=settings(max_examples=60, phases=[Phase.generate], stateful_step_count=50),
    )
