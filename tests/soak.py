"""Eight threads allocate, fill, check and free under a tight limit. Run by `python dev.py soak`."""

import argparse
import contextlib
import gc
import random
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import psutil

import bridges
from tests.support import KIB, MIB, POOLS, address, allocate, numba_cuda

THREADS, LIMIT, HOLD_LIMIT = 8, 256 * MIB, 8 * MIB
LIBRARIES = "numba", "helper", "cupy", "rmm", "cuda.core"
FILL = """extern "C" __global__ void fill(unsigned char *bytes, long long count, int value) {
    for (long long i = blockIdx.x * 256 + threadIdx.x; i < count; i += gridDim.x * 256)
        bytes[i] = value;
}"""


def _size(rng):
    kind = rng.random()
    if kind < 0.7:
        return rng.choice([256, 4 * KIB, 64 * KIB])
    return 4 * rng.randrange(1, 256 * KIB if kind < 0.99 else 12 * MIB)


# A fixed set, since Numba itself keeps about 1 KiB for good for each shape that it has seen.
SIZES = [_size(rng) for rng in [random.Random(0)] * 2000]


class Soak:
    def __init__(self, name, safe):
        import cupy
        import rmm

        rmm.set_logging_level(rmm.level_enum.off)  # it logs each refusal, and there are many
        self.cupy, self.cuda = cupy, numba_cuda()
        self.pool = bridges.install(name, limit=LIMIT, hold_limit=HOLD_LIMIT, stream_safe=safe)
        cuda = self.cuda
        cuda.cudadrv.driver.config.CUDA_LOW_OCCUPANCY_WARNINGS = False  # They are not thread-safe.

        @cuda.jit
        def fill(values, value):
            for index in range(cuda.grid(1), values.size, cuda.gridsize(1)):
                values[index] = value

        @cuda.jit
        def check(values, value, wrong):
            for index in range(cuda.grid(1), values.size, cuda.gridsize(1)):
                if values[index] != value:
                    cuda.atomic.add(wrong, 0, 1)

        self.fill, self.check, self.raw_fill = fill, check, cupy.RawKernel(FILL, "fill")
        self.wrong = self.cuda.mapped_array(1, np.uint32)  # outside the pool
        self.wrong[0] = 0
        self.streams = [cupy.cuda.Stream(non_blocking=index % 2) for index in range(THREADS)]
        self.streams.append(cupy.cuda.Stream.null)
        self.numbas = {stream: cuda.external_stream(stream.ptr) for stream in self.streams}
        self.live, self.refusals = [], []
        self.pool.on_out_of_memory(lambda nbytes: self.retire())
        gc.freeze()  # recovery collects garbage, and would spend its time on the libraries

    def launch(self, kernel, view, stream, *arguments):
        kernel[min(256, view.size // 4096 + 1), 256, self.numbas[stream]](view, *arguments)

    def retire(self):
        """Queue the check of the oldest array, and drop it with that still to run."""
        try:
            _array, view, stream, value = self.live.pop(0)
        except IndexError:
            return False
        self.launch(self.check, view, stream, value, self.wrong)
        return True

    def work(self, seed, count):
        self.cuda.current_context()
        rng, made = random.Random(seed), 0
        while made < count:
            library, nbytes, stream = (
                rng.choice(LIBRARIES),
                rng.choice(SIZES),
                rng.choice(self.streams),
            )
            try:
                with rng.choice(self.streams) if library == "cupy" else contextlib.nullcontext():
                    array = view = allocate(library, nbytes)
            except MemoryError:
                self.refusals.append(threading.get_ident())
                continue
            if library == "cuda.core":
                view = bridges.device_array_from_ptr(address(array), nbytes, "u1")
            elif library in ("rmm", "cupy"):
                view = bridges.to_numba(array, stream=stream)
            made, value = made + 1, rng.getrandbits(8)
            if library == "helper":  # Its address leaves, for a kernel that we do not see.
                arguments = np.uint64(address(array)), np.int64(nbytes), np.int32(value)
                self.raw_fill((min(256, nbytes // 4096 + 1),), (256,), arguments, stream=stream)
            else:
                self.launch(self.fill, view, stream, value)
            self.live.append((array, view, stream, value))
            del array, view
            if len(self.live) > 100:
                self.retire()

    def phase(self, number, count):
        """Returns the process's memory afterwards."""
        with ThreadPoolExecutor(THREADS) as threads:
            seeds = range(number * THREADS, (number + 1) * THREADS)
            list(threads.map(self.work, seeds, [count // THREADS] * THREADS))
        while self.retire():
            pass
        self.cuda.synchronize()
        bridges.trim()
        return psutil.Process().memory_info().rss


def soak(name, count, safe):
    run, began = Soak(name, safe), time.monotonic()
    warm, *_, last = [run.phase(number, count // 4) for number in range(4)]
    wrong, live = int(run.wrong[0]), bridges.snapshot().live_bytes
    print(
        f"{name}: {count:,} allocations in {time.monotonic() - began:.0f} s, {wrong} wrong values, "
        f"{len(run.refusals)} refused, {live} bytes live, "
        f"host memory {(last - warm) / MIB:+.1f} MiB after the first quarter",
        flush=True,
    )
    return not wrong and not live and last - warm < 8 * MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allocations", type=int, default=1_104_000, help="over all pools")
    parser.add_argument("--unsafe", action="store_true", help="the twin, which should fail")
    arguments = parser.parse_args()
    # The direct pool waits for the device at every free, so it gets a small share.
    shares = [1 if name == "direct" else 17 for name in POOLS]
    counts = [arguments.allocations * share // sum(shares) // 32 * 32 for share in shares]
    with ProcessPoolExecutor(len(POOLS), get_context("spawn"), max_tasks_per_child=1) as processes:
        return not all(
            list(processes.map(soak, POOLS, counts, [not arguments.unsafe] * len(POOLS)))
        )


if __name__ == "__main__":
    sys.exit(main())
