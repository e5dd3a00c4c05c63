"""The work that the benchmarks do."""

from __future__ import annotations

from typing import Any

import cupy
import numpy as np
from numba import cuda

_DELAY = cupy.RawKernel(
    """extern "C" __global__ void delay(long long ns, char *touched) {
        long long start, now;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
        do { asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)); } while (now - start < ns);
        *touched = 1;
    }""",
    "delay",
)


def delay(stream: Any, nanoseconds: int, array: Any) -> None:
    ptr = np.uint64(array.device_ctypes_pointer.value)
    _DELAY((1,), (1,), (np.int64(nanoseconds), ptr), stream=stream)


def _add_one(out: Any, values: Any) -> None:
    index = cuda.grid(1)
    if index < out.size:
        out[index] = values[index] + 1


def _add(first: Any, second: Any, out: Any) -> None:
    index = cuda.grid(1)
    if index < out.size:
        out[index] = first[index] + second[index]


add_one, add = cuda.jit(_add_one), cuda.jit(_add)
raw_add = cupy.RawKernel(
    """extern "C" __global__ void add(float *first, float *second, float *out) {
        int index = blockIdx.x * blockDim.x + threadIdx.x;
        out[index] = first[index] + second[index];
    }""",
    "add",
)
