"""`bridges demo`: heat spreading over a plate, by CuPy and Numba in turn, checked against NumPy."""

from __future__ import annotations

import argparse
import json
import sys
import time
import warnings
from typing import Any

import numpy as np

import bridges
from bridges._base import packages
from bridges._base.sizes import pretty
from bridges._cli.console import CardPeak, in_new_process, progress
from bridges._cuda import api
from bridges._reports import text
from bridges._reports.table import Table

_STEPS = 40
_CORNER = 64  # NumPy checks a square of this size.


def main(_: argparse.Namespace) -> int:
    api.start()
    packages.require("cupy")
    runs = {}
    for name, flag in (("without bridges", "plain"), ("with bridges.install()", "bridged")):
        with progress(f"Running {name}"):
            runs[name] = in_new_process(__name__, flag)
    rows = [
        (
            name,
            pretty(run["peak"]),
            f"{run['seconds'] * 1e3:.1f} ms",
            "yes" if run["right"] else "NO",
        )
        for name, run in runs.items()
    ]
    side = _side()
    title = f"{_STEPS} steps of heat flow on a {side} x {side} plate, on {api.device_name(0)}"
    note = "The code is the same in both runs: CuPy makes the plate and cools it, Numba spreads it."
    print(text.render([Table(title, ("", "peak", "time", "matches NumPy"), rows, [note])]))
    return int(not all(run["right"] for run in runs.values()))


def _side() -> int:
    return 8192 if api.card_bytes(0) >= 8 << 30 else 2048


def _plate(xp: Any, side: int) -> Any:
    x = xp.arange(side, dtype=xp.float32)
    rows, columns = xp.meshgrid(x, x, indexing="ij")
    return xp.sin(rows * 0.1) * xp.cos(columns * 0.07) + xp.sin((rows + columns) * 0.5)


def _on_gpu(cupy: Any, cuda: Any, kernel: Any, side: int) -> Any:
    plate = _plate(cupy, side)
    for _ in range(_STEPS):
        spread = cuda.device_array((side, side), np.float32)
        kernel[(side // 32, side // 8), (32, 8)](spread, plate)
        plate = cupy.asarray(spread) * 0.99
    return plate[:_CORNER, :_CORNER].get()


def _on_host() -> Any:
    plate = _plate(np, _CORNER + _STEPS)  # Heat moves one cell in a step.
    for _ in range(_STEPS):
        around = np.pad(plate, 1, mode="edge")
        total = around[:-2, 1:-1] + around[2:, 1:-1] + around[1:-1, :-2] + around[1:-1, 2:]
        plate = (plate + total) * np.float32(0.2) * np.float32(0.99)
    return plate[:_CORNER, :_CORNER]


def _measure(bridged: bool) -> dict[str, Any]:
    if bridged:
        bridges.install()
    cupy, cuda = packages.require("cupy"), packages.require("numba")

    def spread(out: Any, plate: Any) -> None:
        x, y = cuda.grid(2)
        last = plate.shape[0] - 1
        total = plate[max(y - 1, 0), x] + plate[min(y + 1, last), x]
        total += plate[y, max(x - 1, 0)] + plate[y, min(x + 1, last)]
        out[y, x] = (plate[y, x] + total) * np.float32(0.2)

    kernel = cuda.jit(spread)
    _on_gpu(cupy, cuda, kernel, 128)  # This compiles the kernels.
    with CardPeak() as peak:
        _on_gpu(cupy, cuda, kernel, _side())
    began = time.perf_counter()
    result = _on_gpu(cupy, cuda, kernel, _side())
    seconds = time.perf_counter() - began
    return {
        "peak": peak.nbytes,
        "seconds": seconds,
        "right": np.allclose(result, _on_host(), atol=1e-4),
    }


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*Grid size")
    print(json.dumps(_measure(sys.argv[1] == "bridged")))
