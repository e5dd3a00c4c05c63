"""Timing on a host whose speed drifts: what is compared is interleaved, and the median kept."""

from __future__ import annotations

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

from bridges._cuda import api
from bridges._cuda.context import gpus

Call = Callable[[], object]


# A pool needs a few batches to get the blocks that it will go on reusing.
_WARM_UP_BATCHES, _BATCHES = 6, 5
_loop_seconds: list[float] = []


def _fixed_loop() -> float:
    began = time.perf_counter()
    for number in range(2000):
        dict(number=number)
    return time.perf_counter() - began


def microseconds(call: Call, count: int, *, host_bound: bool = True) -> float:
    """For one call, with its result dropped, after a warm-up. The GPU's part is included.

    If `host_bound`, each batch is scaled by a fixed loop timed beside it, to the speed that the
    host had when this was first called.
    """
    gpu, times = gpus[api.current_device()], []
    if not _loop_seconds:
        _loop_seconds.append(statistics.median(_fixed_loop() for _ in range(500)))
    warm_up, batches = (_WARM_UP_BATCHES, _BATCHES) if host_bound else (1, 1)
    for _ in range(warm_up + batches):
        loop, began = _fixed_loop(), time.perf_counter()
        for _ in itertools.repeat(None, count):
            call()
        with gpu.current():
            api.call("cuCtxSynchronize")
        seconds = time.perf_counter() - began
        times.append(
            seconds * 2 * _loop_seconds[0] / (loop + _fixed_loop()) if host_bound else seconds
        )
    return statistics.median(times[warm_up:]) / count * 1e6


def interleaved(timers: Mapping[str, Callable[[], float]], rounds: int = 9) -> dict[str, float]:
    results = defaultdict(list)
    for _ in range(rounds):
        for name, timer in timers.items():
            results[name].append(timer())
    return {name: statistics.median(times) for name, times in results.items()}
