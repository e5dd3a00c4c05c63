"""A cuDF pipeline: Parquet, a filter, a Numba kernel, CuPy, a join and a group-by."""

from __future__ import annotations

import contextlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import bridges
from bridges._cli.bench import peers, trips
from bridges._cli.bench.timing import verdict
from bridges._cli.console import CardPeak, in_new_process, progress
from bridges._reports.table import Table
from bridges._sizes import pretty

_DEFAULTS, _HAND_WIRED = "cuDF's defaults", "hand-wired RMM pool"
_SETUPS = _DEFAULTS, _HAND_WIRED, "RmmPool", "CupyPool", "DriverPool"
_ROUNDS, _RUNS = 5, 5


def _using(setup: str) -> contextlib.AbstractContextManager[None]:
    if setup == _DEFAULTS:
        return contextlib.nullcontext()
    return peers.using(peers.RMM_PLUGIN if setup == _HAND_WIRED else setup)


def _time_and_peak(setup: str, path: str) -> tuple[list[float], int]:
    import cupy
    from numba import cuda

    helpers: Any = cuda.device_array, cuda.as_cuda_array, cupy.asarray
    if setup in peers.POOLS:
        helpers = bridges.device_array, bridges.to_numba, bridges.to_cupy
    with _using(setup):
        with CardPeak() as peak:
            for _ in range(2):
                trips.on_gpu(path, *helpers)
        times = []
        for _ in range(_RUNS):
            began = time.perf_counter()
            trips.on_gpu(path, *helpers)
            times.append(time.perf_counter() - began)
    return times, peak.nbytes


def _compare(path: str) -> dict[str, tuple[float, float]]:
    import cudf  # noqa: F401  (it sets the defaults)

    _time_and_peak(_DEFAULTS, path)  # compiles, and loads the kernels
    rounds = [{setup: _time_and_peak(setup, path) for setup in _SETUPS} for _ in range(_ROUNDS)]
    return {
        setup: (
            float(np.median([each[setup][0] for each in rounds])),
            statistics.median(each[setup][1] for each in rounds),
        )
        for setup in _SETUPS
    }


def measure() -> list[Table]:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "trips.parquet"))
        with progress(f"Writing {trips.ROWS:,} rows"):
            trips.write(path)
        with progress("Timing the cuDF pipeline"):
            results = in_new_process(__name__, path)
    wired_seconds, wired_peak = results[_HAND_WIRED]
    rows = []
    for setup, (seconds, peak) in results.items():
        ratio, met = verdict(seconds / wired_seconds, "at most 1.05")
        if seconds >= results[_DEFAULTS][0] or peak > wired_peak:
            met = "NO"
        rows.append(
            (setup, f"{seconds * 1e3:.1f} ms", pretty(peak), ratio, met * (setup in peers.POOLS))
        )
    goal = (
        "The goal: faster than the defaults, within 1.05 of the hand-wired time, at no higher peak."
    )
    columns = "", "time", "peak", "over hand-wired", "met"
    return [Table(f"cuDF pipeline on {trips.ROWS:,} rows", columns, rows, [goal])]


if __name__ == "__main__":
    print(json.dumps(_compare(sys.argv[1])))
