"""The cost of each call, for bridges with stream safety on and for its peers."""

from __future__ import annotations

import importlib.util
import itertools
import random
import statistics
from collections import defaultdict
from typing import Any

import cupy
import numpy as np
from numba import cuda

import bridges
from bridges._base.sizes import MIB
from bridges._cli.bench import kernels, peers, scale
from bridges._cli.bench.timing import Call, microseconds
from bridges._cli.console import progress
from bridges._reports.table import Table

_ROUNDS = 7
_LENGTH = MIB // 4
_GRID, _BLOCK = 1024, 256

MEMALLOC, VARIED = "memalloc", "the same, never one size twice"
NEW_ARRAY, LIKE, TO_DEVICE = (
    "cuda.device_array",
    "cuda.device_array_like",
    "cuda.to_device of 4 KiB",
)
AS_CUDA_ARRAY, AS_CUPY_ARRAY = "cuda.as_cuda_array", "cupy.asarray of a Numba array"
LAUNCH, LAUNCH_CUPYS = "launch with three Numba arrays", "launch with three CuPy arrays"
LAUNCH_TENSORS, MIXED = "launch with three tensors", "CuPy op, Numba kernel, CuPy op"
CUPY_ONLY, CUPY_VARIED = "CuPy-only x * 2 + 1", "CuPy-only, never one size twice"
DROPS, NO_DROPS = "1 ms kernels on 4 streams, each dropping 32 MiB", "the same, with no drop"
NUMBAS_DROPS = "the same, where only Numba's kernels get the array"
HELPER = "bridges.device_array"
_FREE_THROUGH_NUMBA = MEMALLOC, VARIED, NEW_ARRAY, LIKE, TO_DEVICE, MIXED

Cases = dict[str, tuple[Call, int]]


def _launch_with(x: Any, y: Any, out: Any) -> tuple[Call, int]:
    return lambda: kernels.add[_GRID, _BLOCK](x, y, out), 128


def _unchanged_code() -> Cases:
    x, y, z = (cupy.ones(_LENGTH, np.float32) for _ in range(3))
    numbas = [cuda.device_array(_LENGTH, np.float32) for _ in range(3)]
    ready, host = numbas[0], np.ones(1024, np.float32)
    memalloc = cuda.current_context().memory_manager.memalloc
    sizes = itertools.cycle(random.Random(0).sample(range(1024, MIB), 5000))
    pieces = itertools.cycle([x[:n] for n in random.Random(0).sample(range(256, _LENGTH), 2000)])
    streams = itertools.cycle([cupy.cuda.Stream(non_blocking=True) for _ in range(4)])

    def mixed() -> object:
        out = cuda.device_array(_LENGTH, np.float32)
        kernels.add[_GRID, _BLOCK](x * 2, y, out)
        return cupy.asarray(out) + 1

    def with_a_drop() -> None:
        kernels.delay(next(streams), 10**6, cuda.device_array(8 * MIB, np.float32))

    def with_numbas_drop() -> None:
        stream, array = next(streams), cuda.device_array(8 * MIB, np.float32)
        kernels.delay(stream, 10**6, ready)
        kernels.add[1, 1, cuda.external_stream(stream.ptr)](array, array, array)

    cases: Cases = {
        MEMALLOC: (lambda: memalloc(MIB), 1024),
        VARIED: (lambda: memalloc(next(sizes)), 512),
        NEW_ARRAY: (lambda: cuda.device_array(_LENGTH, np.float32), 256),
        LIKE: (lambda: cuda.device_array_like(ready), 256),
        TO_DEVICE: (lambda: cuda.to_device(host), 64),
        AS_CUDA_ARRAY: (lambda: cuda.as_cuda_array(x), 128),
        AS_CUPY_ARRAY: (lambda: cupy.asarray(ready), 128),
        LAUNCH: _launch_with(*numbas),
        LAUNCH_CUPYS: _launch_with(x, y, z),
    }
    if importlib.util.find_spec("torch"):
        import torch

        cases[LAUNCH_TENSORS] = _launch_with(*torch.ones(3, _LENGTH, device="cuda"))
    return cases | {
        MIXED: (mixed, 43),
        CUPY_ONLY: (lambda: x * 2 + 1, 64),
        CUPY_VARIED: (lambda: next(pieces) * 2 + 1, 256),
        DROPS: (with_a_drop, 100),
        NUMBAS_DROPS: (with_numbas_drop, 100),
        NO_DROPS: (lambda: kernels.delay(next(streams), 10**6, ready), 100),
    }


def _helpers() -> Cases:
    x, ready = cupy.ones(_LENGTH, np.float32), cuda.device_array(_LENGTH, np.float32)
    return {
        HELPER: (lambda: bridges.device_array(_LENGTH, np.float32), 256),
        "bridges.to_numba": (lambda: bridges.to_numba(x), 256),
        "bridges.to_cupy": (lambda: bridges.to_cupy(ready), 256),
    }


def _floors() -> Cases:
    x, y, z = (cupy.ones(_LENGTH, np.float32) for _ in range(3))
    first, second, out = (cuda.device_array(_LENGTH, np.float32) for _ in range(3))
    malloc = cupy.get_default_memory_pool().malloc

    def mixed() -> object:
        x * 2
        kernels.add[_GRID, _BLOCK](first, second, out)
        return x + 1

    def raw_launch() -> None:
        kernels.raw_add((_GRID,), (_BLOCK,), (x, y, z))

    return {
        MEMALLOC: (lambda: malloc(MIB), 1024),
        **dict.fromkeys([NEW_ARRAY, HELPER], (lambda: cupy.empty(_LENGTH, np.float32), 256)),
        **dict.fromkeys([LAUNCH, LAUNCH_CUPYS, LAUNCH_TENSORS], (raw_launch, 128)),
        MIXED: (mixed, 43),
        CUPY_ONLY: (lambda: x * 2 + 1, 64),
    }


def _time_all(setups: list[str]) -> dict[str, dict[str, float]]:
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number in range(1, _ROUNDS + 1):
        with progress(f"Timing calls, round {number} of {_ROUNDS}"):
            for setup in setups:
                with peers.using(setup):
                    _time_one(setup, samples)
    return {
        case: {setup: statistics.median(times) for setup, times in by_setup.items()}
        for case, by_setup in samples.items()
    }


def _time_one(setup: str, samples: dict[str, dict[str, list[float]]]) -> None:
    cases = _floors() if setup == peers.FLOOR else _unchanged_code()
    for case, (call, count) in (cases | (_helpers() if setup in peers.POOLS else {})).items():
        if setup == peers.BUILT_IN and case in _FREE_THROUGH_NUMBA:
            count = min(count, 33)  # Numba frees eleven at a time, and takes long over it.
        is_host_bound = case not in (DROPS, NUMBAS_DROPS, NO_DROPS)
        samples[case][setup].append(microseconds(call, count, host_bound=is_host_bound))


def _ratios(by_setup: dict[str, float]) -> tuple[str, str]:
    ours, floor = by_setup[peers.PLAIN], by_setup.get(peers.FLOOR)
    best = min((by_setup[peer] for peer in peers.PEERS if peer in by_setup), default=None)
    return f"{best / ours:.2f}" if best else "", f"{ours / floor:.2f}" if floor else ""


def measure() -> list[Table]:
    has_torch = importlib.util.find_spec("torch") is not None
    pools = [pool for pool in peers.POOLS if has_torch or pool != "TorchPool"]
    setups = [*peers.PEERS, *pools, peers.FLOOR]
    times = {case: found for case, found in _time_all(setups).items() if peers.PLAIN in found}
    with progress("Timing with a million live blocks"):
        note = f"With 1,000,000 live blocks, our cost is {scale.ratio():.2f} of that with 1,000."
    rows = [
        (case, *(f"{found[setup]:.2f}" if setup in found else "" for setup in setups))
        for case, found in times.items()
    ]
    ratios = [(case, *_ratios(found)) for case, found in times.items()]
    columns = "", "the best peer's time over ours", "our time over the floor's"
    return [
        Table("Microseconds for a call and its free", ("", *setups), rows),
        Table(f"Plain {peers.PLAIN}", columns, [row for row in ratios if any(row[1:])], [note]),
    ]
