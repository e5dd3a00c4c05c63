"""Whether work on one stream is slowed by the pool while another stream is busy."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable

import cupy
import torch
from numba import cuda

from bridges._base.sizes import MIB
from bridges._cli.bench import kernels, peers
from bridges._cli.bench.timing import interleaved
from bridges._cli.console import progress
from bridges._reports.table import Table

_ROUNDS = 3
_SIDE_KERNEL_NS, _SECONDS, _STEPS_IN_A_BATCH = 10**9, 0.9, 100


def _step_microseconds(stream: cupy.cuda.Stream, nbytes: int, seconds: float) -> float:
    """The mean time of `x * 2 + 1` on `stream`, so that a single long wait counts."""
    with stream:
        x = cupy.zeros(nbytes // 4, cupy.float32)
        steps, began = 0, time.perf_counter()
        while time.perf_counter() < began + seconds:
            for _ in range(_STEPS_IN_A_BATCH):
                x * 2 + 1
            stream.synchronize()
            steps += _STEPS_IN_A_BATCH
        return (time.perf_counter() - began) / steps * 1e6


def _beside_a_long_kernel(nbytes: int) -> float:
    side, touched = cupy.cuda.Stream(non_blocking=True), cuda.device_array(1, "u1")
    kernels.delay(side, 1, touched)
    _step_microseconds(cupy.cuda.Stream.null, nbytes, 0.05)
    with side:
        kernels.delay(side, _SIDE_KERNEL_NS, touched)
    microseconds = _step_microseconds(cupy.cuda.Stream.null, nbytes, _SECONDS)
    side.synchronize()
    return microseconds


def _loader_beside_training(nbytes: int) -> float:
    """The training steps are on the default stream, in a thread of their own."""
    side, weights = cupy.cuda.Stream(non_blocking=True), torch.zeros(MIB, device="cuda")
    is_done = threading.Event()

    def train() -> None:
        while not is_done.is_set():
            torch.cuda._sleep(200_000_000)  # This many cycles take about 0.1 s.
            (weights * 2).sum().item()

    _step_microseconds(side, nbytes, 0.05)
    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        return _step_microseconds(side, nbytes, _SECONDS / 2)
    finally:
        is_done.set()
        trainer.join()


def _under(setup: str, case: Callable[[int], float], nbytes: int) -> float:
    with peers.using(setup):
        return case(nbytes)


def measure() -> list[Table]:
    torch.cuda.init()
    cases = {
        "On the default stream, beside a 1 s kernel": _beside_a_long_kernel,
        "In a loader, beside training steps": _loader_beside_training,
    }
    setups, rows = (peers.BUILT_IN, peers.PLAIN), []
    for name, case in cases.items():
        for nbytes in (4 * MIB, 64 * MIB):
            with progress(name):
                timers = {setup: functools.partial(_under, setup, case, nbytes) for setup in setups}
                without, ours = interleaved(timers, _ROUNDS).values()
            figures = f"{without:.1f}", f"{ours:.1f}", f"{ours / without:.2f}"
            rows.append((f"{name}, {nbytes // MIB} MiB", *figures))
    return [Table("Microseconds for CuPy's x * 2 + 1", ("", *setups, "ratio"), rows)]
