"""Programs of allocations and frees in all five libraries, each played in a process of its own.

A step is `[library, units]`, or the number of an earlier step whose array is dropped. Twenty units
fill what is left of the card.
"""

import importlib
import itertools
import multiprocessing
import os
import random
import re
import sys
import threading

import bridges
from tests.support import FAKE, MIB, allocate, numba_cuda

FIVE = "numba", "torch", "cupy", "rmm", "jax"
CANNOT_ASK_US = "jax", "bare"
UNITS = 20


def random_program(seed):
    rng, steps, live = random.Random(seed), [], {}
    libraries = rng.sample([*FIVE, "bare"], rng.randint(2, 4))
    while len(steps) < 30:
        units = rng.choice([1, 1, 2, 3, 4, 5, 7, 9, 12, 15])
        if live and (rng.random() < 0.4 or units + sum(live.values()) > UNITS):
            steps.append(rng.choice(list(live)))
            del live[steps[-1]]
        else:
            live[len(steps)] = units
            steps.append([rng.choice(libraries), units])
    return steps


def in_turn(libraries, units):
    return [*itertools.chain(*[([name, units], 2 * at) for at, name in enumerate(libraries)])]


class Bare:
    """As cuBLAS or another process takes memory."""

    def __init__(self, nbytes):
        self._driver = importlib.import_module("cuda.bindings.driver")
        status, self._ptr = self._driver.cuMemAlloc(nbytes)
        if status:
            self._ptr = None
            raise (MemoryError if "MEMORY" in status.name else RuntimeError)(status.name)

    def __del__(self):
        if self._ptr is not None:
            self._driver.cuMemFree(self._ptr)


def keep_the_default_stream_busy():
    if FAKE:
        fake = sys.modules["tests.fake"].activate()
        threading.Timer(0.02, fake.finish, [[fake.run(0, 0)]]).start()
    else:
        importlib.import_module("tests.races").delay(0, 20_000_000)


def _play(steps, installs, ballast, is_busy, outcome):
    """Sends, for each step that succeeded, the share of the card that was free after it."""
    if installs:
        bridges.install()
    numba_cuda().current_context()
    driver = importlib.import_module("cuda.bindings.driver")
    card = driver.cuMemGetInfo()[2]
    arrays, spare = {"ballast": Bare(int(card * ballast) or 1)}, []
    # Half a unit is left for rounding. On a GPU, the libraries also need room to load their code.
    room = driver.cuMemGetInfo()[1] - (not FAKE) * 1024 * MIB
    unit = 2 * room // (2 * UNITS + 1) // (2 * MIB) * 2 * MIB
    for number, step in enumerate(steps):
        try:
            if isinstance(step, int):
                del arrays[step]
            else:
                library, nbytes = step[0], step[1] * unit
                arrays[number] = Bare(nbytes) if library == "bare" else allocate(library, nbytes)
        except Exception as error:
            if isinstance(error, MemoryError) or re.search("(?i)out.of.memory", str(error)):
                break
            raise
        if is_busy:
            keep_the_default_stream_busy()
        spare.append(driver.cuMemGetInfo()[1] / card)
    outcome.send(spare)
    os._exit(0)


def play(steps, installs, ballast=0, is_busy=False):
    """This process must not have started CUDA."""
    for name in ("cupy", "rmm", "torch", "jax"):
        importlib.import_module(name)
    numba_cuda()
    forking = multiprocessing.get_context("fork")
    ours, theirs = forking.Pipe()
    child = forking.Process(target=_play, args=(steps, installs, ballast, is_busy, theirs))
    child.start()
    theirs.close()
    spare = ours.recv()
    child.join()
    return spare


def steps_that_must_fit(steps, spare_without_us):
    """Those who cannot ask us are promised room only if there was a fifth of the card to spare."""
    for number, spare in enumerate(spare_without_us):
        step = steps[number]
        if not isinstance(step, int) and step[0] in CANNOT_ASK_US and spare < 0.2:
            return steps[:number]
    return steps[: len(spare_without_us)]
