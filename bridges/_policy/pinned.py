"""Page-locked host memory, cached because pinning it takes milliseconds."""

from __future__ import annotations

from bridges._cuda import memory
from bridges._cuda.streams import Stream
from bridges._engine.source import Region, Source
from bridges._policy.options import Options, SourceKind
from bridges._policy.state import PoolState
from bridges._sizes import MIB

CACHE_BYTES = 256 * MIB


class PinnedSource(Source):
    def __init__(self, device: int) -> None:
        super().__init__(device, "pinned", caches=False)

    def take(self, nbytes: int, stream: Stream) -> Region:
        return Region(self, memory.allocate_pinned(nbytes), nbytes)

    def give(self, region: Region) -> None:
        memory.free_pinned(region.ptr)


pinned = PoolState(SourceKind("pinned", PinnedSource, on_card=False))


def follow(options: Options) -> None:
    pinned.configure(Options(stream_safe=options.stream_safe, hold_limit=CACHE_BYTES))


follow(Options())
