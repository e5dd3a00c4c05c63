"""What each report says, apart from how it is drawn. Every cell is plain text."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bridges._core.client import NOT_IMPORTED
from bridges._core.sizes import pretty, total
from bridges._core.snapshot import Group, HeapStats, Snapshot, grouped
from bridges._insight.records import Holder, Trace

_MOST_ROWS = 12
_FIGURES = "live", "held", "reserved", "peak", "limit"
_FIGURE = re.compile(r"(-?[\d,.]+( \w+)?|unknown|none)?")
NATIVE = "native (not attributed)"


class Table(NamedTuple):
    title: str
    columns: tuple[str, ...] = ()
    rows: Sequence[tuple[str, ...]] = ()
    notes: Sequence[str] = ()
    bar: Sequence[tuple[str, int]] = ()  # parts of the card

    def is_numeric(self, column: int) -> bool:
        return column > 0 and all(_FIGURE.fullmatch(row[column]) for row in self.rows)


def snapshot(now: Snapshot) -> list[Table]:
    title = f"GPU {now.device}, " + (f"{now.pool} pool" if now.pool else "no pool installed")
    groups = grouped(now.blocks, by_line=now._is_difference)
    rows = [(_source(group), pretty(group.nbytes), f"{group.blocks:,}") for group in groups]
    if now.native_bytes:
        rows.append((NATIVE, pretty(now.native_bytes), ""))
    columns = "library", "size", "blocks"
    if now._is_difference:
        title += f": {pretty(now.live_bytes)} allocated since, and still live"
        return [Table(title, columns, *_cut(rows, _heap_notes(now.nrt)))]
    title += f": reserved {pretty(now.reserved_bytes)}, peak {pretty(now.peak_bytes)}"
    if now.limit_bytes is not None:
        title += f", limit {pretty(now.limit_bytes)}"
    return [Table(title, columns, rows, _library_notes(now) + _heap_notes(now.nrt), _card(now))]


def _source(group: Group) -> str:
    return f"{group.library} at {group.line}" if group.line else group.library


def _card(now: Snapshot) -> list[tuple[str, int]]:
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
    return notes + [
        f"{name} is not on the pool: {library.reason}"
        for name, library in now.libraries.items()
        if now.pool and not library.shared and library.reason != NOT_IMPORTED
    ]


def _heap_notes(heap: HeapStats | None) -> list[str]:
    if heap is None:
        return []
    return [
        f"Inside kernels: {heap.alloc:,} allocations, {heap.leaked:,} not freed. "
        "These are on the device heap, which is not the pool's."
    ]


def trace(it: Trace) -> list[Table]:
    at_peak = _line_rows(it.peak_lines)
    if unseen := it.peak_bytes - sum(group.nbytes for group in it.peak_lines):
        at_peak.append((NATIVE, "", pretty(unseen), ""))
    return [Table(f"Peak: {pretty(it.peak_bytes)}", _LINES, *_cut(at_peak)), survivors(it)]


def survivors(it: Trace) -> Table:
    rows = _line_rows(it.survivors)
    if it.native_growth:
        rows.append((NATIVE, "", pretty(it.native_growth), ""))
    nbytes = sum(group.nbytes for group in it.survivors) + it.native_growth
    return Table(f"Still live: {pretty(nbytes)}", _LINES, *_cut(rows, _heap_notes(it.nrt)))


_LINES = "line", "library", "size", "blocks"


def _line_rows(groups: Sequence[Group]) -> list[tuple[str, ...]]:
    return [
        (g.line or "(allocated earlier)", g.library, pretty(g.nbytes), f"{g.blocks:,}")
        for g in groups
    ]


def holders(found: Sequence[Holder]) -> list[Table]:
    rows = [(h.name, pretty(h.nbytes), h.library, _some(h.other_names)) for h in found[:_MOST_ROWS]]
    rest = found[_MOST_ROWS:]
    notes = [f"{len(rest):,} more hold {pretty(sum(h.nbytes for h in rest))}."] if rest else []
    title = "Holders" if found else "Nothing holds GPU memory"
    return [Table(title, ("name", "size", "library", "also held by"), rows, notes)]


def cluster(workers: Mapping[str, Snapshot]) -> Table:
    def figures(now: Snapshot) -> list[int | None]:
        return [getattr(now, f"{name}_bytes") for name in _FIGURES]

    def cells(amounts: list[int | None]) -> list[str]:
        return [*map(pretty, amounts[:-1]), "none" if amounts[-1] is None else pretty(amounts[-1])]

    rows = [(name, now.pool or "none", *cells(figures(now))) for name, now in workers.items()]
    if len(workers) > 1:
        columns = zip(*map(figures, workers.values()), strict=True)
        rows.append(("total", "", *cells([total(column) for column in columns])))
    return Table(f"{len(workers)} worker(s)", ("worker", "pool", *_FIGURES), rows)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def _cut(
    rows: Sequence[tuple[str, ...]], notes: Sequence[str] = ()
) -> tuple[Sequence[tuple[str, ...]], list[str]]:
    more = [f"And {len(rows) - _MOST_ROWS:,} more."] if len(rows) > _MOST_ROWS else []
    return rows[:_MOST_ROWS], [*more, *notes]
