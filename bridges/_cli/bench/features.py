"""Pinned memory, graph replay, tracking and the search for holders."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from numba import cuda

import bridges
from bridges._arrays.cupy_streams import as_cupy_stream
from bridges._base.sizes import MIB
from bridges._cli.bench import kernels, peers
from bridges._cli.bench.timing import interleaved, microseconds
from bridges._cli.console import progress
from bridges._reports.table import Table

Row = tuple[str, ...]


def _pinned() -> Row:
    def timer(setup: str, count: int) -> Callable[[], float]:
        def run() -> float:
            with peers.using(setup):
                return microseconds(lambda: cuda.pinned_array(16 * MIB, np.uint8), count)

        return run

    times = interleaved({"Numba": timer(peers.BUILT_IN, 2), "ours": timer(peers.PLAIN, 100)}, 5)
    return _compared("16 MiB pinned_array, with our cache", times["Numba"], times["ours"])


def _replay() -> Row:
    with peers.using(peers.PLAIN):
        start, stream = cupy.ones(1024, np.float32), cuda.stream()
        launch = kernels.add_one[4, 256, stream]

        def step() -> object:
            x = start
            for _ in range(10):
                out = bridges.device_array(1024, np.float32, stream=stream)
                launch(out, bridges.to_numba(x * 1, stream=stream))
                x = bridges.to_cupy(out, stream=stream)
            return x

        with as_cupy_stream(stream):
            step()
            with bridges.capture(stream) as graph:
                step()
            timers = {
                "launched": lambda: microseconds(step, 10),
                "replayed": lambda: microseconds(graph.launch, 300, host_bound=False),
            }
            times = interleaved(timers, 5)
        graph.close()
    return _compared("20-kernel step, with a graph", times["launched"], times["replayed"])


def _compared(what: str, without: float, with_it: float) -> Row:
    return what, f"{without:,.2f} us", f"{with_it:,.2f} us"


def _tracking(name: str) -> Row:
    # This is run as the user's code, so that the search up the stack ends where it would for them.
    code = compile(f"lambda: {name}(1024)", "user.py", "eval")
    call = eval(code, {"__name__": "user", "cupy": cupy, "cuda": cuda})

    def tracked() -> float:
        with bridges.track():
            return microseconds(call, 1024)

    with peers.using(peers.PLAIN):
        times = interleaved({"off": lambda: microseconds(call, 1024), "on": tracked}, 7)
    return _compared(f"{name}, with track()", times["off"], times["on"])


class _Record:
    def __init__(self, number: int) -> None:
        self.number, self.tags = number, [number]


def _holders() -> Row:
    with peers.using(peers.PLAIN):
        records: list[Any] = [_Record(number) for number in range(500_000)]
        records[-1].tags.append(cupy.empty(MIB))
        began = time.perf_counter()
        found = bridges.holders()
        seconds = time.perf_counter() - began
    assert found[0].name.endswith("[499999].tags[1]"), found
    return "holders() among a million objects", "", f"{seconds:.2f} s"


def _eviction() -> Row:
    chunks: list[Any] = []

    def add_a_chunk() -> None:
        chunks.append(cupy.empty(64 * MIB, np.uint8))

    with peers.using(peers.PLAIN):
        bridges.install(limit="1GiB").on_out_of_memory(lambda _: chunks.pop(0) is not None)
        for _ in range(32):
            add_a_chunk()
        each = microseconds(add_a_chunk, 100)
        chunks.clear()
    return "an allocation for which a callback evicts a chunk", "", f"{each:,.0f} us"


def _snapshot() -> Row:
    with peers.using(peers.PLAIN):
        return "snapshot()", "", f"{microseconds(bridges.snapshot, 100):,.0f} us"


def measure() -> list[Table]:
    with progress("Timing pinned memory, graphs, tracking and holders"):
        rows = [
            _pinned(),
            _replay(),
            _tracking("cupy.empty"),
            _tracking("cuda.device_array"),
            _eviction(),
            _holders(),
            _snapshot(),
        ]
    return [Table(f"Features, under {peers.PLAIN}", ("", "without", "with"), rows)]
