"""Page-locked host memory, cached because pinning it takes milliseconds."""

from __future__ import annotations

from bridges._base.sizes import MIB
from bridges._cuda import memory
from bridges._pool.options import Options, SourceKind
from bridges._pool.source import Region, Source
from bridges._pool.state import PoolState

CACHE_BYTES = 256 * MIB


class PinnedSource(Source):
    def __init__(self, device: int) -> None:
        super().__init__(device, "pinned", caches=False)

    def take(self, nbytes: int, on_legacy: bool) -> Region:
        return Region(self, memory.allocate_pinned(nbytes), nbytes)

    def give(self, region: Region, on_legacy: bool) -> None:
        memory.free_pinned(region.ptr)


pinned = PoolState(SourceKind("pinned", PinnedSource, on_card=False))


def follow(options: Options) -> None:
    pinned.configure(Options(stream_safe=options.stream_safe, hold_limit=CACHE_BYTES))


follow(Options())
