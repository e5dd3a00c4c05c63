"""Whether our share of an allocation costs more when many blocks are live."""

from __future__ import annotations

from collections.abc import Callable

from bridges._base.sizes import GIB, MIB
from bridges._cli.bench.timing import interleaved, microseconds
from bridges._pool.allocate import allocate
from bridges._pool.options import Options, SourceKind
from bridges._pool.source import Region, Source
from bridges._pool.state import PoolState


class _MadeUpSource(Source):
    """Makes addresses up, so that only our share of the cost is left."""

    def __init__(self, device: int) -> None:
        super().__init__(device, "made up", caches=False)
        self.located = self.is_quiet = True
        self._next = 1 << 50

    def take(self, nbytes: int, on_legacy: bool) -> Region:
        self._next += nbytes
        return Region(self, self._next - nbytes, nbytes)


def _pool_with(live_blocks: int) -> PoolState:
    pool = PoolState(SourceKind("made up", _MadeUpSource))
    pool.configure(Options(hold_limit=GIB))
    for _ in range(live_blocks):
        allocate(pool.here(), 512, "bench", None)
    return pool


def _timer(pool: PoolState) -> Callable[[], float]:
    here = pool.here()
    return lambda: microseconds(lambda: allocate(here, MIB, "bench", None).release(), 20_000)


def ratio() -> float:
    pools = {"few": _pool_with(1000), "many": _pool_with(1_000_000)}
    times = interleaved({name: _timer(pool) for name, pool in pools.items()})
    for pool in pools.values():
        for block in list(pool.allocations.values()):
            block.release()
        pool.here().trim()
    return times["many"] / times["few"]
