"""Frozen records of how memory stands. Every report is a function of these."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class BlockRecord:
    ptr: int
    nbytes: int
    library: str
    serial: int  # tells apart blocks that had the same address at different times
    line: str | None  # where it was allocated, if it was tracked


@dataclass(frozen=True)
class LibraryRecord:
    shared: bool  # its allocations come from the pool
    stream_safe: bool  # what it frees waits for every stream
    recovers: bool  # when it runs out, recovery runs first
    reason: str


@dataclass(frozen=True)
class HeapStats:
    """Counts of allocations made inside kernels. They come from the device heap, not the pool."""

    alloc: int
    free: int
    mi_alloc: int
    mi_free: int

    @property
    def leaked(self) -> int:
        return self.alloc - self.free

    @property
    def mi_leaked(self) -> int:
        return self.mi_alloc - self.mi_free

    @classmethod
    def total(cls, parts: Iterable[HeapStats | None]) -> HeapStats | None:
        rows = [dataclasses.astuple(part) for part in parts if part]
        return cls(*map(sum, zip(*rows, strict=True))) if rows else None

    def __sub__(self, earlier: HeapStats) -> HeapStats:
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(earlier), strict=True)
        return HeapStats(*(now - then for now, then in pairs))


@dataclass(frozen=True, repr=False)
class Snapshot:
    """One pool on one device at one moment. A figure that the pool cannot know is None."""

    pool: str | None
    device: int
    live_bytes: int
    held_bytes: int
    reserved_bytes: int | None
    peak_bytes: int
    blocks: tuple[BlockRecord, ...]
    libraries: Mapping[str, LibraryRecord] = field(default_factory=dict, hash=False)
    native_bytes: int | None = None  # the part of live_bytes that was not taken through us
    limit_bytes: int | None = None
    card_free_bytes: int | None = None
    card_total_bytes: int | None = None
    nrt: HeapStats | None = None
    _is_difference: bool = False

    def __sub__(self, earlier: Snapshot) -> Snapshot:
        """What was allocated after `earlier` and is still live. The other figures are ours."""
        if not isinstance(earlier, Snapshot):
            return NotImplemented
        if earlier.device != self.device:
            raise ValueError(f"the snapshots are of GPU {self.device} and GPU {earlier.device}")
        old = {block.serial for block in earlier.blocks}
        blocks = tuple(block for block in self.blocks if block.serial not in old)
        native = self.native_bytes and max(0, self.native_bytes - (earlier.native_bytes or 0))
        return dataclasses.replace(
            self,
            blocks=blocks,
            live_bytes=sum(block.nbytes for block in blocks) + (native or 0),
            native_bytes=native,
            nrt=self.nrt - earlier.nrt if self.nrt and earlier.nrt else self.nrt,
            _is_difference=True,
        )

    def __repr__(self) -> str:
        from bridges._insight import text

        return text.snapshot(self)

    def _repr_html_(self) -> str:
        from bridges._insight import html

        return html.snapshot(self)


@dataclass(frozen=True)
class Group:
    """Blocks of one library, from one line."""

    library: str
    line: str | None
    nbytes: int
    blocks: int


def grouped(blocks: tuple[BlockRecord, ...], *, by_line: bool = True) -> list[Group]:
    """Largest first."""
    nbytes: Counter[tuple[str, str | None]] = Counter()
    counts: Counter[tuple[str, str | None]] = Counter()
    for block in blocks:
        key = block.library, block.line if by_line else None
        nbytes[key] += block.nbytes
        counts[key] += 1
    return [Group(*key, size, counts[key]) for key, size in nbytes.most_common()]
