"""What the rule's programs need to do on either driver. None of it tells bridges anything."""

import contextlib
import ctypes
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from cuda.bindings import driver

import tests.fake
from tests.races import delay
from tests.support import FAKE, address

fake = tests.fake.activate() if FAKE else None
_GIVES_UP_AFTER = 10 * 10**9  # Nanoseconds.


def checked(result):
    status, *values = result
    assert not status, status.name
    return values[0] if values else None


def new_stream(non_blocking=True):
    """The handle of a stream that no library knows."""
    return int(checked(driver.cuStreamCreate(int(non_blocking))))


@functools.cache
def start():
    """Load our kernels, since loading one waits for the device."""
    from tests.support import allocate, numba_cuda

    numba_cuda().current_context()
    Flag(0).set()
    touch(allocate("cupy", 8), 0)
    checked(driver.cuCtxSynchronize())


class Flag:
    """A kernel on `stream` that runs until the host sets a flag."""

    def __init__(self, stream):
        if fake:
            self._kernel = fake.run(0, 0, stream)
            return
        self._ptr = checked(driver.cuMemHostAlloc(4, 2))
        self._flag = ctypes.c_int.from_address(self._ptr)
        self._flag.value = 0
        self._ended = checked(driver.cuEventCreate(2))
        delay(stream, _GIVES_UP_AFTER, self._ptr)
        checked(driver.cuEventRecord(self._ended, stream))

    def set(self):
        """Returns whether the kernel was still waiting. If not, the program would have hung."""
        if fake:
            was_waiting = not self._kernel.done
            fake.finish([self._kernel])
        else:
            was_waiting = bool(driver.cuEventQuery(self._ended)[0])
            self._flag.value = 1
        return was_waiting

    def lets_finish(self, stream):
        """Whether the work on another stream can end while this kernel waits."""
        if fake:
            return self._kernel not in fake.on_stream(stream)
        deadline = time.monotonic() + 5
        while driver.cuStreamQuery(stream)[0]:
            if time.monotonic() > deadline:
                return False
        return True


def touch(array, stream):
    """Queue a write to the start of an array."""
    if fake:
        fake.run(address(array), 1, stream)
    else:
        checked(driver.cuMemsetD8Async(address(array), 1, 1, stream))


@functools.cache
def kernel():
    """A Numba kernel that adds one to the first byte of an array. It is loaded already."""
    from tests.support import allocate, numba_cuda

    @numba_cuda().jit("(u1[::1],)")
    def add_one(values):
        values[0] += 1

    add_one[1, 1](allocate("numba", 8))
    return add_one


@contextlib.contextmanager
def bare_capture(stream, mode):
    """Gives a list, to which the name of the status that ends the capture is then added."""
    outcome = []
    checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode(mode)))
    try:
        yield outcome
    finally:
        outcome.append(driver.cuStreamEndCapture(stream)[0].name)


def in_a_thread(function):
    def run():
        from tests.support import numba_cuda

        numba_cuda().current_context()
        return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def sizes(count, smallest, largest):
    """Seeded, and as many from each power of two."""
    powers = np.random.default_rng(0).uniform(np.log2(smallest), np.log2(largest), count)
    return [int(2**power) for power in powers]
