"""Frozen records of how memory stands. Every report is a function of these."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from bridges._base.sizes import pretty
from bridges._reports import card, html, text
from bridges._reports.card import Part
from bridges._reports.table import Table

NATIVE = "native (not attributed)"
NOT_IMPORTED = "not imported"


@dataclass(frozen=True, slots=True)
class BlockRecord:
    ptr: int
    nbytes: int
    library: str
    serial: int  # This tells apart blocks that had the same address at different times.
    line: str | None  # Where it was allocated, if it was tracked.


@dataclass(frozen=True)
class LibraryRecord:
    shared: bool  # Its allocations come from the pool.
    stream_safe: bool  # What it frees waits for the streams that we follow.
    recovers: bool  # When it runs out, recovery runs first.
    reason: str
    _has_features_off: bool = field(default=False, repr=False)  # If so, `reason` names them.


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
    native_bytes: int | None = None  # The part of live_bytes that was not taken through us.
    limit_bytes: int | None = None
    card_free_bytes: int | None = None
    card_total_bytes: int | None = None
    nrt: HeapStats | None = None
    source: str | None = None  # Where new blocks come from. Under "auto" it may differ from `pool`.
    card: tuple[Part, ...] = ()  # These add up to what is used of the whole card.
    _is_difference: bool = False
    _is_paused: bool = False

    def __setstate__(self, state: dict[str, object]) -> None:
        """The first release had no `card` and no `source`. Its pools drew only on their own."""
        vars(self).update({"source": state["pool"], "card": (), **state})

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
        return text.render(snapshot_tables(self))

    def _repr_html_(self) -> str:
        return html.render(snapshot_tables(self))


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


def snapshot_tables(now: Snapshot) -> list[Table]:
    title = f"GPU {now.device}, " + (f"{now.pool} pool" if now.pool else "no pool installed")
    if now.pool and now.source not in (now.pool, None):
        title += f", drawing on {now.source}"
    if now._is_paused:
        title += ", as it stood when this process paused"
    groups = grouped(now.blocks, by_line=now._is_difference)
    rows = [(_source(group), pretty(group.nbytes), f"{group.blocks:,}") for group in groups]
    if now.native_bytes:
        rows.append((NATIVE, pretty(now.native_bytes), ""))
    columns = "library", "size", "blocks"
    if now._is_difference:
        title += f": {pretty(now.live_bytes)} allocated since, and still live"
        return [Table(title, columns, rows, heap_notes(now.nrt)).shortened()]
    title += f": reserved {pretty(now.reserved_bytes)}, peak {pretty(now.peak_bytes)}"
    if now.limit_bytes is not None:
        title += f", limit {pretty(now.limit_bytes)}"
    notes = _library_notes(now) + heap_notes(now.nrt)
    if now.card:
        return [card.table(title, now.card, now.card_free_bytes or 0, notes)]
    return [Table(title, columns, rows, notes, _bar_without_parts(now))]


def _source(group: Group) -> str:
    return f"{group.library} at {group.line}" if group.line else group.library


def _bar_without_parts(now: Snapshot) -> list[tuple[str, int]]:
    """For a snapshot that the first release stored."""
    parts = [("live", now.live_bytes), ("held", now.held_bytes)]
    if now.reserved_bytes is not None:
        parts.append(("idle", max(0, now.reserved_bytes - now.live_bytes - now.held_bytes)))
    if now.card_total_bytes is not None and now.card_free_bytes is not None:
        ours = sum(nbytes for _, nbytes in parts)
        parts.append(("other", max(0, now.card_total_bytes - now.card_free_bytes - ours)))
        parts.append(("free", now.card_free_bytes))
    return parts


def _library_notes(now: Snapshot) -> list[str]:
    shared = [name for name, library in now.libraries.items() if library.shared]
    notes = [f"Sharing the pool: {', '.join(shared)}."] if shared else []
    notes += [
        f"{name} {library.reason}"
        for name, library in now.libraries.items()
        if library.shared and library._has_features_off
    ]
    return notes + [
        f"{name} is not on the pool: {library.reason}"
        for name, library in now.libraries.items()
        if now.pool and not library.shared and library.reason != NOT_IMPORTED
    ]


def heap_notes(heap: HeapStats | None) -> list[str]:
    if heap is None:
        return []
    return [
        f"Inside kernels: {heap.alloc:,} allocations, {heap.leaked:,} not freed. "
        "These are on the device heap, which is not the pool's."
    ]
