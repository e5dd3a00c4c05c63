"""The race matrix, on a GPU: `python -m tests.races POOL` prints its counts as JSON.

In a trial, a write to an array is queued behind a gate, and the array is dropped. Another library
then allocates until it may have been given that memory, and fills it from another stream. Then the
gate opens. The trial is wrong if the late write shows in the new array.
"""

import itertools
import json
import sys
import time
import warnings
from collections import Counter

import numpy as np

import bridges
from bridges._engine.held import BATCH_BLOCKS
from bridges._interop.cupy_streams import as_cupy_stream
from tests.support import KIB, MIB, address, allocate, numba_cuda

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


def trial(cuda, write, gate, frees, allocates, nbytes, writer, filler):
    owner = allocate(frees.split()[0], nbytes)
    ptr = address(owner)
    if frees in ("rmm", "torch", "cupy"):
        view = bridges.to_numba(owner, stream=writer)
    else:  # no view of ours keeps these
        view = (
            owner
            if frees in ("numba", "helper")
            else bridges.device_array_from_ptr(ptr, nbytes, "u1")
        )
    gate[0] = 0
    delay(writer, 40_000_000, gate.gpu_data.device_pointer_value)
    write[1, 1, writer](view, 1)
    del owner, view
    small = nbytes < HOLD_LIMIT
    for _ in range((BATCH_BLOCKS + 8) * small):  # enough to seal the batch
        allocate(frees.split()[0], nbytes)
    takers, target = [], None
    while target is None and len(takers) < (3 * BATCH_BLOCKS if small else 2):
        takers.append(allocate(allocates, nbytes))
        target = ptr if 0 <= ptr - address(takers[-1]) < nbytes else None
    spot = bridges.device_array_from_ptr(target or address(takers[0]), 1, "u1")
    write[1, 1, filler](spot, 7)
    filled, patience = cuda.event(), time.monotonic() + 0.005
    filled.record(filler)
    while target and not filled.query() and time.monotonic() < patience:
        pass
    gate[0] = 1
    cuda.synchronize()
    return int(spot.copy_to_host()[0] != 7)


def main(name):
    warnings.filterwarnings("ignore", ".*Grid size")
    bridges.install(name, hold_limit=HOLD_LIMIT)
    import cupy
    import rmm  # noqa: F401
    import torch  # noqa: F401

    cuda = numba_cuda()

    @cuda.jit
    def write(array, value):
        array[0] = value

    gate = cuda.mapped_array(1, np.int32)
    keep = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]
    loose, other_loose = (cuda.external_stream(stream.ptr) for stream in keep)
    pairs = {
        "default": (0, loose),
        "blocking": (cuda.stream(), cuda.stream()),
        "non-blocking": (loose, 0),
        "per-thread": (cuda.per_thread_default_stream(), other_loose),
    }
    trial(cuda, write, gate, "numba", "torch", KIB, 0, 0)  # loading a kernel waits for the device
    results = {}
    for safe in (True, False):
        bridges.install(stream_safe=safe)
        trials, wrong = 0, Counter()
        for frees, allocates, size, kind in itertools.product(FREES, ALLOCATES, SIZES, pairs):
            # A native free is ordered on its own stream, and only Numba's side is ours to order.
            if "natively" in frees and (kind != "default" or allocates in ("rmm", "torch")):
                continue
            trials += 1
            wrong[f"{frees} > {allocates}, {size}"] += trial(
                cuda, write, gate, frees, allocates, SIZES[size], *pairs[kind]
            )
        results["safe" if safe else "unsafe"] = {"trials": trials, "wrong": +wrong}
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
