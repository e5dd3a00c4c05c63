"""Peak memory of a CuPy, Numba and PyTorch pipeline, twice through, under each set-up."""

from __future__ import annotations

import json
import sys
from typing import Any

import numpy as np

import bridges
from bridges._cli.bench import kernels, peers
from bridges._cli.console import CardPeak, in_new_process, progress
from bridges._cuda import api
from bridges._reports.table import Table
from bridges._sizes import GIB, pretty

_SETUPS = peers.BUILT_IN, peers.CUPY_PLUGIN, peers.RMM_PLUGIN, *peers.POOLS


def _stage_bytes() -> int:
    api.start()
    return min(8 * GIB, api.card_bytes(0) // 8 // 4096 * 4096)


def _pipeline(cupy: Any, cuda: Any, torch: Any, nbytes: int, after_stage: Any) -> None:
    length = nbytes // 4
    arrays = [cupy.full(length // 4, 1, np.float32) for _ in range(4)]
    assert all(array[-1] == 1 for array in arrays)
    after_stage()
    del arrays
    out, values = (cuda.device_array(length // 2, np.float32) for _ in range(2))
    kernels.add_one[length // 512, 256](out, values)
    after_stage()
    del out, values
    tensor = torch.ones(length, device="cuda")
    tensor += 1
    after_stage()


def _peak(setup: str) -> int:
    import cupy
    from numba import cuda

    with peers.using(setup):
        import torch

        _pipeline(cupy, cuda, torch, 4096, lambda: None)  # loads the kernels
        bridges.trim()
        with CardPeak() as peak:
            for _ in range(2):
                _pipeline(cupy, cuda, torch, _stage_bytes(), peak.sample)
    return peak.nbytes


def measure() -> list[Table]:
    rows = []
    for setup in _SETUPS:
        with progress(f"Measuring peak memory: {setup}"):
            rows.append((setup, pretty(in_new_process(__name__, setup))))
    title = f"Peak of a CuPy, Numba and PyTorch pipeline with stages of {pretty(_stage_bytes())}"
    return [Table(title, ("", "peak"), rows)]


if __name__ == "__main__":
    print(json.dumps(_peak(sys.argv[1])))
