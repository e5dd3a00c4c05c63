"""Random programs that change pools and options, pause and reset the device, keep their values."""

import gc
import os
import random
import traceback

import cupy
import pytest

import bridges
from bridges._pausing import room
from tests.support import MIB, allocate, contents, fill, numba_cuda, script

POOLS = "auto", "cupy", "rmm", "driver", "direct"
OPTIONS = {"check": [True, False], "limit": ["1GiB", None], "hold_limit": [0, "16MiB"]}


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.arrays = {}  # Each is filled with its key.
        self.others = []  # These are streams, and arrays that a reset has destroyed.

    def install(self):
        names = self.random.sample(list(OPTIONS), self.random.randrange(3))
        options = {name: self.random.choice(OPTIONS[name]) for name in names}
        bridges.install(self.random.choice(POOLS), **options)

    def make(self):
        library = self.random.choice(["numba", "helper", "cupy", "rmm"])
        nbytes, value = self.random.choice([1000, MIB, 20 * MIB]), max(self.arrays, default=0) + 1
        self.arrays[value] = allocate(library, nbytes)
        fill(self.arrays[value], value, nbytes)

    def make_a_stream(self):
        self.others.append(cupy.cuda.Stream(non_blocking=True))

    def drop(self):
        if self.arrays:
            del self.arrays[self.random.choice(list(self.arrays))]

    def drop_older_arrays(self):
        self.others = [each for each in self.others if isinstance(each, cupy.cuda.Stream)]
        gc.collect()

    def trim(self):
        bridges.trim(self.random.choice([0, "8MiB"]))

    def drop_while_paused(self):
        bridges.pause()
        self.drop()
        bridges.resume()

    def reset(self):
        self.others += self.arrays.values()
        self.arrays.clear()
        numba_cuda().close()
        numba_cuda().current_context()

    def run(self):
        steps = [self.install, self.make, self.drop] * 3
        steps += [self.make_a_stream, self.drop_older_arrays, self.trim]
        steps += [self.drop_while_paused, self.reset, bridges.check]
        self.install()
        numba_cuda().current_context()
        for _ in range(40):
            self.random.choice(steps)()
            assert all(contents(array, 1000) == {value} for value, array in self.arrays.items())
        self.arrays.clear()
        self.drop_older_arrays()
        bridges.check()
        bridges.trim()
        assert bridges.snapshot().live_bytes == bridges.snapshot().held_bytes == 0


def run_in_a_child(seed, driver):
    """A fork is much quicker than a new Python, and works since CUDA has not started."""
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0, f"seed {seed}"
        return
    try:
        room.SECONDS_TO_SETTLE = 0
        Program(seed).run()
        assert not driver.misuses, driver.misuses
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


@pytest.mark.fake
def test_no_value_changes_and_nothing_is_left():
    script("""
        import gc, os, rmm
        from numba import cuda
        from tests.pool.test_random_lifetimes import run_in_a_child
        os.dup2(1, 2)  # Each pause says what it has moved.
        gc.freeze()
        for seed in range(40):
            run_in_a_child(seed, tests.fake.activate())
    """)
