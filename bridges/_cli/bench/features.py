"""Pinned memory, graph replay, tracking and the search for holders."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from numba import cuda

import bridges
from bridges._cli.bench import kernels, peers
from bridges._cli.bench.timing import interleaved, microseconds, verdict
from bridges._cli.console import progress
from bridges._reports.table import Table
from bridges._sizes import MIB

Row = tuple[str, ...]


def _pinned() -> Row:
    def timer(setup: str, count: int) -> Callable[[], float]:
        def run() -> float:
            with peers.using(setup):
                return microseconds(lambda: cuda.pinned_array(16 * MIB, np.uint8), count)

        return run

    times = interleaved({"Numba": timer(peers.BUILT_IN, 2), "ours": timer("CupyPool", 100)}, 5)
    return _faster("16 MiB pinned_array, against Numba's own", times["Numba"], times["ours"], 10)


def _replay() -> Row:
    with peers.using("CupyPool"):
        start, stream = cupy.ones(1024, np.float32), cuda.stream()
        launch = kernels.add_one[4, 256, stream]

        def step() -> object:
            x = start
            for _ in range(10):
                out = bridges.device_array(1024, np.float32, stream=stream)
                launch(out, bridges.to_numba(x * 1, stream=stream))
                x = bridges.to_cupy(out, stream=stream)
            return x

        with cupy.cuda.Stream.from_external(stream):
            step()
            with bridges.capture(stream) as graph:
                step()
            timers = {
                "launched": lambda: microseconds(step, 10),
                "replayed": lambda: microseconds(graph.launch, 300, host_bound=False),
            }
            times = interleaved(timers, 5)
        graph.close()
    return _faster(
        "20-kernel step replayed, against launched", times["launched"], times["replayed"], 5
    )


def _faster(what: str, theirs: float, ours: float, times: int) -> Row:
    goal = f"times faster, at least {times}"
    return what, f"{theirs:.1f} us", f"{ours:.1f} us", goal, *verdict(theirs / ours, goal)


def _tracking(name: str, new: Callable[..., Any]) -> Row:
    # Run as the user's code, so that the search up the stack ends where it would for them.
    call = eval(compile("lambda: new(1024)", "user.py", "eval"), {"__name__": "user", "new": new})

    def tracked() -> float:
        with bridges.track():
            return microseconds(call, 1024)

    with peers.using("CupyPool"):
        times = interleaved({"off": lambda: microseconds(call, 1024), "on": tracked}, 7)
    goal = "us more, at most 2"
    figures = f"{times['off']:.2f} us", f"{times['on']:.2f} us"
    return f"{name} under track()", *figures, goal, *verdict(times["on"] - times["off"], goal)


class _Record:
    def __init__(self, number: int) -> None:
        self.number, self.tags = number, [number]


def _holders() -> Row:
    with peers.using("CupyPool"):
        records: list[Any] = [_Record(number) for number in range(500_000)]
        records[-1].tags.append(cupy.empty(MIB))
        began = time.perf_counter()
        found = bridges.holders()
        seconds = time.perf_counter() - began
    assert found[0].name.endswith("[499999].tags[1]"), found
    goal = "seconds, at most 2"
    return (
        "holders() among a million objects",
        "",
        f"{seconds:.2f} s",
        goal,
        *verdict(seconds, goal),
    )


def measure() -> list[Table]:
    with progress("Timing pinned memory, graphs, tracking and holders"):
        rows = [
            _pinned(),
            _replay(),
            _tracking("bridges.device_array", bridges.device_array),
            _tracking("cupy.empty", cupy.empty),
            _tracking("cuda.device_array", cuda.device_array),
            _holders(),
        ]
    return [Table("Features, on CupyPool", ("", "without", "with", "goal", "result", "met"), rows)]
