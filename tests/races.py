"""The race trials, on a GPU: `python -m tests.races POOL` prints their counts as JSON.

In a trial, a write to an array is queued behind a gate, and the array is dropped. A library then
allocates until it may have been given that memory, and fills it at once from two streams. Then the
gate opens. The trial is wrong if the late write shows in the new array.
"""

import functools
import itertools
import json
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import bridges
from bridges._arrays.cupy_streams import as_cupy_stream
from bridges._pool.held import WAIT_BLOCKS
from tests.support import KIB, MIB, address, allocate, numba_cuda, peek

SIZES = {"small": 16 * KIB, "large": 32 * MIB}
HOLD_LIMIT = 16 * MIB
FREES = "numba", "helper", "cupy", "cuda.core", "rmm", "torch", "rmm natively", "torch natively"
ALLOCATES = "numba", "cupy", "cuda.core", "rmm", "torch"
DELAY = """extern "C" __global__ void delay(long long ns, volatile int *gate) {
    long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do { asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); }
    while (now - start < ns && !(gate && *gate));
}"""


def delay(stream, ns, gate=0):
    """Keep `stream` busy for that long, or until the integer at address `gate` is set."""
    import cupy

    stream = as_cupy_stream(stream) if stream else cupy.cuda.Stream.null
    cupy.RawKernel(DELAY, "delay")((1,), (1,), (np.int64(ns), np.uint64(gate)), stream=stream)


class Trials:
    """Each method that is named `late_...` queues the late write, and may return a check."""

    def __init__(self):
        import cupy
        import rmm  # noqa: F401
        import torch
        from cuda.bindings import driver

        self.cupy, self.torch, self.driver, self.cuda = cupy, torch, driver, numba_cuda()

        @self.cuda.jit
        def write(array, first, last, value):
            array[first] = array[last] = value

        self.write, self.gate = write, self.cuda.mapped_array(1, np.int32)
        self.loose = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
        self.side = torch.cuda.Stream()

    def hold_up(self, stream):
        delay(stream, 40_000_000, self.gate.gpu_data.device_pointer_value)

    def late_kernel(self, frees, stream, array):
        if frees in ("rmm", "torch", "cupy"):
            array = bridges.to_numba(array, stream=stream)
        elif frees not in ("numba", "helper"):  # No view of ours keeps these.
            array = bridges.device_array_from_ptr(peek(array), 2, "u1")
        self.hold_up(stream)
        self.write[1, 1, stream](array, 0, 1, 1)

    def late_on_a_destroyed_stream(self, array):
        handle = int(self.driver.cuStreamCreate(1)[1])
        self.late_kernel("numba", self.cuda.external_stream(handle), array)
        self.driver.cuStreamDestroy(handle)
        same_handle = self.cupy.cuda.Stream(non_blocking=True)
        self.write[1, 1, self.cuda.external_stream(same_handle.ptr)](array, 2, 2, 0)
        same_handle.synchronize()

    def late_cupy_operation(self, stream, array):
        with stream:
            self.hold_up(stream)
            array[:2].fill(1)

    def late_in_a_third_thread(self, stream, array):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(self.late_cupy_operation, stream, array).result()

    def late_by_raw_address(self, array):
        self.hold_up(self.loose[0])
        self.driver.cuMemsetD8Async(address(array), 1, 2, self.loose[0].ptr)

    def late_through_a_tensor(self, array):
        tensor = bridges.to_torch(array)
        with self.torch.cuda.stream(self.side):
            self.hold_up(self.side)
            tensor[:2].fill_(1)

    def late_read_in_a_backward_pass(self, array):
        torch = self.torch
        values = bridges.to_torch(array)[:4].view(torch.float32).fill_(3)
        weight = torch.ones(1, device="cuda", requires_grad=True)
        torch.cuda.synchronize()
        with torch.cuda.stream(self.side):
            loss = (weight * values).sum()
            del values
            self.hold_up(self.side)
            loss.backward()
        return lambda: weight.grad.item() == 3

    def run(self, frees, late, allocates, nbytes, fillers):
        """Returns whether the trial went wrong."""
        self.gate[0] = 0
        owner = allocate(frees, nbytes)
        ptr, check = peek(owner), late(owner)
        del owner
        small = nbytes < HOLD_LIMIT
        for _ in range((WAIT_BLOCKS + 16) * small):  # These are enough to end a batch.
            allocate(frees, nbytes)
        takers, target = [], None
        while target is None and len(takers) < (3 * WAIT_BLOCKS if small else 2):
            takers.append(allocate(allocates, nbytes))
            target = ptr if 0 <= ptr - peek(takers[-1]) < nbytes - 1 else None
        spot = bridges.device_array_from_ptr(target or peek(takers[0]), 2, "u1")
        # Memory that its library takes natively is ready only on the stream that it was made on.
        is_ours = peek(takers[-1]) in bridges.current_pool().allocations
        patience, events = time.monotonic() + 0.005, []
        for place, stream in enumerate(fillers if is_ours else (0, 0)):
            self.write[1, 1, stream](spot, place, place, 7)
            events.append(self.cuda.event())
            events[-1].record(stream)
        while target and time.monotonic() < patience and not all(e.query() for e in events):
            pass
        self.gate[0] = 1
        self.cuda.synchronize()
        return spot.copy_to_host().tolist() != [7, 7] or not (check is None or check())

    def all(self):
        """For each trial: its kind, the library that frees, the late write, and the takers."""
        cuda, cupy, partial = self.cuda, self.cupy, functools.partial
        first, *fillers = (cuda.external_stream(stream.ptr) for stream in self.loose)
        writers = [0, cuda.stream(), first, cuda.per_thread_default_stream()]
        for frees, allocates, writer in itertools.product(FREES, ALLOCATES, writers):
            # A native free is ordered on its own stream, and only our blocks are ours to order.
            if "natively" not in frees or not (writer or allocates in ("rmm", "torch")):
                late = partial(self.late_kernel, frees, writer)
                yield f"{frees} > {allocates}", frees.split()[0], late, allocates, fillers
        others = {
            "a current stream": ("cupy", partial(self.late_cupy_operation, self.loose[0])),
            "a third thread": ("cupy", partial(self.late_in_a_third_thread, self.loose[0])),
            "per-thread": ("cupy", partial(self.late_in_a_third_thread, cupy.cuda.Stream.ptds)),
            "a destroyed stream": ("numba", self.late_on_a_destroyed_stream),
            "a raw address": ("numba", self.late_by_raw_address),
            "a tensor of Numba's array": ("numba", self.late_through_a_tensor),
            "a tensor of CuPy's array": ("cupy", self.late_through_a_tensor),
            "a backward pass": ("cupy", self.late_read_in_a_backward_pass),
        }
        for (kind, (frees, late)), allocates in itertools.product(others.items(), ALLOCATES[:2]):
            yield kind, frees, late, allocates, fillers


def main(name):
    warnings.filterwarnings("ignore", ".*Grid size")
    bridges.install(name, hold_limit=HOLD_LIMIT)
    trials, results = Trials(), {}
    for _, *trial, fillers in list(trials.all())[-17:]:  # Loading a kernel waits for the device.
        trials.run(*trial, KIB, fillers)
    for safe in (True, False):
        bridges.install(stream_safe=safe)
        count, wrong = 0, Counter()
        for (kind, *trial, fillers), size in itertools.product(trials.all(), SIZES):
            count += 1
            wrong[f"{kind}, {size}"] += trials.run(*trial, SIZES[size], fillers)
        results["safe" if safe else "unsafe"] = {"trials": count, "wrong": +wrong}
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
