"""Published programs that launch Numba kernels. This script times one, and never installs.

They are STUMPY's matrix profile (by Sean Law and others), pysdtw's soft dynamic time warping (by
Antoine Loriette), warprnnt_numba's transducer loss (by Somshubra Majumdar) and diffct's projector
(by Yipeng Sun), each called as its documentation shows.
"""

from __future__ import annotations

import importlib
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from bridges._cli.console import wait_for_turn


def _matrix_profile(stumpy: Any) -> Callable[[], Any]:
    series = np.random.default_rng(0).random(10_000)
    return lambda: stumpy.gpu_stump(series, 50)[:, 0].astype(float)


def _soft_dtw(pysdtw: Any) -> Callable[[], Any]:
    torch = importlib.import_module("torch")
    loss = pysdtw.SoftDTW(gamma=1.0, use_cuda=True)
    start, target = torch.from_numpy(np.random.default_rng(0).random((2, 4, 128, 8), "f4")).cuda()

    def fit() -> Any:
        x = start.clone().requires_grad_()
        optimizer = torch.optim.SGD([x], lr=0.01)
        for _ in range(50):
            optimizer.zero_grad()
            loss(x, target).sum().backward()
            optimizer.step()
        return x.detach().cpu().numpy()

    return fit


def _transducer_loss(warprnnt: Any) -> Callable[[], Any]:
    torch, rng = importlib.import_module("torch"), np.random.default_rng(0)
    loss = warprnnt.RNNTLossNumba(blank=0, reduction="sum")
    start = torch.from_numpy(rng.random((4, 32, 9, 32), "f4")).cuda()
    labels = torch.from_numpy(rng.integers(1, 32, (4, 8), "i4")).cuda()
    lengths = [torch.full((4,), count, dtype=torch.int32, device="cuda") for count in (32, 8)]

    def fit() -> Any:
        x = start.clone().requires_grad_()
        optimizer = torch.optim.SGD([x], lr=0.01)
        for _ in range(100):
            optimizer.zero_grad()
            loss(x, labels, *lengths).backward()
            optimizer.step()
        return x.detach().cpu().numpy()

    return fit


def _projections(diffct: Any) -> Callable[[], Any]:
    """Its back-projection adds atomically, so that would never give the same bits twice."""
    torch = importlib.import_module("torch")
    path = diffct.spiral_trajectory_3d(
        8, sid=80.0, sdd=128.0, z_range=10.0, n_turns=1.0, device="cpu"
    )
    scan = diffct.Projector(
        path, volume_shape=(32, 32, 32), detector_shape=(48, 32), detector_spacing=0.8
    )
    volumes = torch.from_numpy(np.random.default_rng(0).random((200, 32, 32, 32), "f4")).cuda()
    return lambda: torch.stack([scan.project(each) for each in volumes]).sum(0).cpu().numpy()


PROGRAMS = {
    "stumpy": _matrix_profile,
    "pysdtw": _soft_dtw,
    "warprnnt_numba": _transducer_loss,
    "diffct": _projections,
}


def _measure(name: str) -> dict[str, Any]:
    program = PROGRAMS[name](importlib.import_module(name))
    result = program()  # This run also compiles.
    wait_for_turn()
    times = []
    for _ in range(3):
        began = time.perf_counter()
        program()
        times.append(time.perf_counter() - began)
    return {"seconds": statistics.median(times), "result": result.tolist()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(_measure(sys.argv[1])))
