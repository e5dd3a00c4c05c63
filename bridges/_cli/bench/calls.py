"""The cost of each call, for bridges with stream safety on and for its peers."""

from __future__ import annotations

import itertools
import random
import statistics
from collections import defaultdict
from collections.abc import Callable

import cupy
import numpy as np
from numba import cuda

import bridges
from bridges._cli.bench import kernels, peers
from bridges._cli.bench.timing import Call, interleaved, microseconds, verdict
from bridges._cli.console import progress
from bridges._cuda.streams import Stream
from bridges._engine.source import Region, Source
from bridges._policy.options import Options, SourceKind
from bridges._policy.state import PoolState
from bridges._reports.table import Table
from bridges._sizes import GIB, MIB

_ROUNDS = 7
_LENGTH = MIB // 4
_FLOOR = "floor"
_SETUPS = (
    peers.BUILT_IN,
    peers.CUPY_PLUGIN,
    peers.LEAN_PLUGIN,
    "CupyPool",
    peers.RMM_PLUGIN,
    "RmmPool",
    "DriverPool",
)

MEMALLOC, VARIED = "memalloc and free", "the same, never one size twice"
UNCHANGED, NEW_ARRAY = "unchanged cuda.device_array", "new array, by bridges.device_array"
TO_NUMBA, TO_CUPY = "CuPy array as a Numba array", "Numba array as a CuPy array"
MIXED, CUPY_ONLY = "CuPy op, Numba kernel, CuPy op", "CuPy-only x * 2 + 1"
CUPY_VARIED = "CuPy-only, never one size twice"
DROPS, NO_DROPS = "1 ms kernel of 4 streams, with a drop", "the same, with no drop"
_TIMES_FASTER = {MEMALLOC: 4, UNCHANGED: 1.1, NEW_ARRAY: 5, TO_NUMBA: 10, MIXED: 2}

Cases = dict[str, tuple[Call, int]]


def _cases(ours: bool) -> Cases:
    x, ready = cupy.ones(_LENGTH, np.float32), cuda.device_array(_LENGTH, np.float32)
    memalloc, launch = cuda.current_context().memory_manager.memalloc, kernels.add_one[1024, 256]
    new = bridges.device_array if ours else cuda.device_array
    to_numba = bridges.to_numba if ours else cuda.as_cuda_array
    to_cupy = bridges.to_cupy if ours else cupy.asarray
    sizes = itertools.cycle(random.Random(0).sample(range(1024, MIB), 5000))
    pieces = itertools.cycle([x[:n] for n in random.Random(0).sample(range(256, _LENGTH), 2000)])
    streams = itertools.cycle([cupy.cuda.Stream(non_blocking=True) for _ in range(4)])

    def mixed() -> object:
        out = new(_LENGTH, np.float32)
        launch(out, to_numba(x * 2))
        return to_cupy(out) + 1

    return {
        MEMALLOC: (lambda: memalloc(MIB), 1024),
        VARIED: (lambda: memalloc(next(sizes)), 512),
        UNCHANGED: (lambda: cuda.device_array(_LENGTH, np.float32), 256),
        NEW_ARRAY: (lambda: new(_LENGTH, np.float32), 256),
        TO_NUMBA: (lambda: to_numba(x), 256),
        TO_CUPY: (lambda: to_cupy(ready), 256),
        MIXED: (mixed, 43),
        CUPY_ONLY: (lambda: x * 2 + 1, 64),
        CUPY_VARIED: (lambda: next(pieces) * 2 + 1, 256),
        DROPS: (lambda: kernels.delay(next(streams), 10**6, new(8 * MIB, np.float32)), 100),
        NO_DROPS: (lambda: kernels.delay(next(streams), 10**6, ready), 100),
    }


def _floors() -> Cases:
    x, malloc = cupy.ones(_LENGTH, np.float32), cupy.get_default_memory_pool().malloc
    out, values = (cuda.device_array(_LENGTH, np.float32) for _ in range(2))
    launch = kernels.add_one[1024, 256]

    def mixed() -> object:
        x * 2
        launch(out, values)
        return x + 1

    return {
        MEMALLOC: (lambda: malloc(MIB), 1024),
        NEW_ARRAY: (lambda: cupy.empty(_LENGTH, np.float32), 256),
        MIXED: (mixed, 43),
    }


def _time_all() -> dict[str, dict[str, float]]:
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number in range(1, _ROUNDS + 1):
        with progress(f"Timing calls, round {number} of {_ROUNDS}"):
            for setup in (*_SETUPS, _FLOOR):
                with peers.using(peers.BUILT_IN if setup == _FLOOR else setup):
                    _time_one(setup, samples)
    return {
        case: {setup: statistics.median(times) for setup, times in by_setup.items()}
        for case, by_setup in samples.items()
    }


def _time_one(setup: str, samples: dict[str, dict[str, list[float]]]) -> None:
    cases = _floors() if setup == _FLOOR else _cases(setup in peers.POOLS)
    for case, (call, count) in cases.items():
        host_bound = case not in (DROPS, NO_DROPS)
        if setup == peers.BUILT_IN and host_bound and case not in (CUPY_ONLY, CUPY_VARIED):
            count = min(count, 33)  # it frees eleven at a time, and takes long
        samples[case][setup].append(microseconds(call, count, host_bound=host_bound))


class _MadeUpSource(Source):
    """Makes addresses up, so that only our share of the cost is left."""

    def __init__(self, device: int) -> None:
        super().__init__(device, "made up", caches=False)
        self.located = True
        self._next = 1 << 50

    def take(self, nbytes: int, stream: Stream) -> Region:
        self._next += nbytes
        return Region(self, self._next - nbytes, nbytes)


def _pool_with(live_blocks: int) -> PoolState:
    pool = PoolState(SourceKind("made up", _MadeUpSource))
    pool.configure(Options(hold_limit=GIB))
    for _ in range(live_blocks):
        pool.allocators.here().take(512, "bench")
    return pool


def _timer(pool: PoolState) -> Callable[[], float]:
    take = pool.allocators.here().take
    return lambda: microseconds(lambda: take(MIB, "bench").release(), 20_000)


def _cost_of_scale() -> float:
    pools = {"few": _pool_with(1000), "many": _pool_with(1_000_000)}
    times = interleaved({name: _timer(pool) for name, pool in pools.items()}, _ROUNDS)
    for pool in pools.values():
        for block in list(pool.allocations.values()):
            block.release()
        pool.allocators.here().pool.trim()
    return times["many"] / times["few"]


def measure() -> list[Table]:
    times = _time_all()
    with progress("Timing with a million live blocks"):
        scale = _cost_of_scale()
    columns = (*_SETUPS, _FLOOR)
    rows = [
        (case, *(f"{by_setup[setup]:.2f}" if setup in by_setup else "" for setup in columns))
        for case, by_setup in times.items()
    ]

    def goal(what: str, bound: str, ratio: Callable[[str], float]) -> tuple[str, ...]:
        cells = [verdict(ratio(pool), bound) for pool in peers.POOLS]
        return what, bound, *(cell for cell, _ in cells), min(met for _, met in cells)

    def times_faster(case: str) -> Callable[[str], float]:
        return lambda pool: times[case][peers.PEER_OF[pool]] / times[case][pool]

    def times_slower(case: str, than: str, setup: str | None = None) -> Callable[[str], float]:
        return lambda pool: times[case][pool] / times[than][setup or pool]

    goals = [
        *(
            goal(f"{c}: times faster", f"at least {n}", times_faster(c))
            for c, n in _TIMES_FASTER.items()
        ),
        goal(f"{MIXED}: over the floor", "toward 1.1", times_slower(MIXED, MIXED, _FLOOR)),
        goal(
            "CuPy-only: over plain CuPy",
            "at most 1.2",
            times_slower(CUPY_ONLY, CUPY_ONLY, peers.BUILT_IN),
        ),
        goal("4 streams: over no drops", "at most 1.1", times_slower(DROPS, NO_DROPS)),
        goal("1,000,000 live blocks: over 1,000", "at most 1.3", lambda pool: scale),
    ]
    return [
        Table("Microseconds for a call and its free", ("", *columns), rows),
        Table("Ratios", ("", "goal", *peers.POOLS, "met"), goals),
    ]
