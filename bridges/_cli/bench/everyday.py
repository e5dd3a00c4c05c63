"""Numba's other everyday calls on arrays of 4 KiB, and the launches of numba-cuda-mlir."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import operator
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from numba import cuda

from bridges._cli.bench import kernels, peers
from bridges._cli.bench.timing import Call, microseconds
from bridges._cli.console import progress
from bridges._reports.table import Table

_LENGTH, _GRID, _BLOCK = 1024, 4, 256
_ROUNDS, _CALLS = 5, 22
_PLUGINS = peers.LEAN_PLUGIN, peers.RMM_PLUGIN


@functools.cache
def _ufunc_and_reduction() -> tuple[Any, Any]:
    def plus(first: Any, second: Any) -> Any:
        return first + second

    return cuda.vectorize(["f4(f4, f4)"])(plus), cuda.reduce(plus)


def _calls() -> dict[str, Call]:
    d, e, f = (cuda.device_array(_LENGTH, np.float32) for _ in range(3))
    host, pool = np.ones(_LENGTH, np.float32), cupy.get_default_memory_pool()
    ufunc, reduction = _ufunc_and_reduction()
    return {
        "d[10:99]": lambda: d[10:99],
        "d[:] = 0": lambda: operator.setitem(d, slice(None), 0),
        "copy_to_device from a device array": lambda: d.copy_to_device(e),
        "copy_to_device from the host": lambda: d.copy_to_device(host),
        "to_device(h, to=d)": lambda: cuda.to_device(host, to=d),
        "launch on three fresh slices": lambda: kernels.add[1, _BLOCK](d[1:], e[1:], f[1:]),
        "@vectorize": lambda: ufunc(d, e),
        "forall": lambda: kernels.add.forall(_LENGTH)(d, e, f),
        "cuda.reduce": lambda: reduction(d),
        "cuda.mapped_array": lambda: cuda.mapped_array(_LENGTH, np.float32),
        "CuPy's used_bytes()": lambda: pool.used_bytes(),
        "cupy.empty of 200 MiB": lambda: cupy.empty(200 << 20, np.uint8),
    } | _calls_beside_torch()


def _calls_beside_torch() -> dict[str, Call]:
    if not importlib.util.find_spec("torch"):
        return {}
    torch = importlib.import_module("torch")

    def step() -> None:
        torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
        cupy.empty(1 << 20, np.uint8)
        cupy.get_default_memory_pool().free_all_blocks()

    return {"a tensor, a CuPy array and free_all_blocks()": step}


@functools.cache
def _mlir_kernel() -> Any:
    mlir = importlib.import_module("numba_cuda_mlir.cuda")

    def add(first: Any, second: Any, out: Any) -> None:
        index = mlir.grid(1)
        out[index] = first[index] + second[index]

    return mlir.jit(add)


def _mlir_calls() -> dict[str, Call]:
    add, cupys = _mlir_kernel(), tuple(cupy.ones((3, _LENGTH), np.float32))
    calls: dict[str, Call] = {
        "RawKernel": lambda: kernels.raw_add((_GRID,), (_BLOCK,), cupys),
        "launch with three CuPy arrays": lambda: add[_GRID, _BLOCK](*cupys),
    }
    if importlib.util.find_spec("torch"):
        tensors = tuple(importlib.import_module("torch").ones(3, _LENGTH, device="cuda"))
        calls["launch with three tensors"] = lambda: add[_GRID, _BLOCK](*tensors)
    return calls


def _table(title: str, make_calls: Callable[[], dict[str, Call]], others: tuple[str, ...]) -> Table:
    setups = peers.BUILT_IN, *others, peers.PLAIN
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with progress(f"Timing: {title}"):
        for setup in setups * _ROUNDS:
            with peers.using(setup):
                for name, call in make_calls().items():
                    samples[name][setup].append(microseconds(call, _CALLS))
    rows = []
    for name, by_setup in samples.items():
        times = [statistics.median(by_setup[setup]) for setup in setups]
        rows.append((name, *(f"{each:.2f}" for each in times), f"{times[0] / times[-1]:.2f}"))
    return Table(title, ("", *setups, "times faster"), rows)


def measure() -> list[Table]:
    tables = [_table("Microseconds for everyday calls", _calls, _PLUGINS)]
    if importlib.util.find_spec("numba_cuda_mlir"):
        tables.append(_table("Microseconds in numba-cuda-mlir", _mlir_calls, ()))
    return tables
