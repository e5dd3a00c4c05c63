"""A cuDF pipeline: Parquet, a filter, a Numba kernel, CuPy, a join and a group-by."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from bridges._base.sizes import pretty
from bridges._cli.bench import peers, trips
from bridges._cli.console import CardPeak, in_new_process, progress
from bridges._reports.table import Table

_DEFAULTS, _HAND_WIRED = "cuDF's defaults", "hand-wired RMM pool"
_SETUPS = _DEFAULTS, _HAND_WIRED, peers.PLAIN, "CupyPool", "DriverPool"
_WITH_TORCH = ("TorchPool",) if importlib.util.find_spec("torch") else ()
_ROUNDS, _RUNS = 5, 5


def _using(setup: str) -> contextlib.AbstractContextManager[None]:
    if setup == _DEFAULTS:
        return contextlib.nullcontext()
    return peers.using(peers.RMM_PLUGIN if setup == _HAND_WIRED else setup)


def _time_and_peak(setup: str, path: str) -> tuple[list[float], int]:
    with _using(setup):
        with CardPeak() as peak:
            for _ in range(2):
                trips.on_gpu(path)
        times = []
        for _ in range(_RUNS):
            began = time.perf_counter()
            trips.on_gpu(path)
            times.append(time.perf_counter() - began)
    return times, peak.nbytes


def _compare(path: str) -> dict[str, tuple[float, float]]:
    import cudf  # noqa: F401  (it sets the defaults)

    _time_and_peak(_DEFAULTS, path)  # This compiles and loads the kernels.
    # PyTorch comes last, because once it has started, a plain install() would draw on it too.
    rounds = [{setup: _time_and_peak(setup, path) for setup in _SETUPS} for _ in range(_ROUNDS)]
    for each in rounds:
        each.update({setup: _time_and_peak(setup, path) for setup in _WITH_TORCH})
    return {
        setup: (
            float(np.median([each[setup][0] for each in rounds])),
            statistics.median(each[setup][1] for each in rounds),
        )
        for setup in rounds[0]
    }


def measure() -> list[Table]:
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "trips.parquet"))
        with progress(f"Writing {trips.ROWS:,} rows"):
            trips.write(path)
        with progress("Timing the cuDF pipeline"):
            results = in_new_process(__name__, path)
    wired = results[_HAND_WIRED][0]
    rows = [
        (setup, f"{seconds * 1e3:.1f} ms", f"{seconds / wired:.2f}", pretty(peak))
        for setup, (seconds, peak) in results.items()
    ]
    columns = "", "time", "over hand-wired", "peak"
    return [Table(f"cuDF pipeline on {trips.ROWS:,} rows", columns, rows)]


if __name__ == "__main__":
    print(json.dumps(_compare(sys.argv[1])))
