"""The tables of a trace, of holders and of a cluster."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bridges._insight.records import Holder, Trace
from bridges._reports.snapshot import NATIVE, Group, Snapshot, heap_notes
from bridges._reports.table import MOST_ROWS, Table
from bridges._sizes import pretty, total

_FIGURES = "live", "held", "reserved", "peak", "limit"


def trace(it: Trace) -> list[Table]:
    at_peak = _line_rows(it.peak_lines)
    if unseen := it.peak_bytes - sum(group.nbytes for group in it.peak_lines):
        at_peak.append((NATIVE, "", pretty(unseen), ""))
    return [Table(f"Peak: {pretty(it.peak_bytes)}", _LINES, at_peak).shortened(), survivors(it)]


def survivors(it: Trace) -> Table:
    rows = _line_rows(it.survivors)
    if it.native_growth:
        rows.append((NATIVE, "", pretty(it.native_growth), ""))
    nbytes = sum(group.nbytes for group in it.survivors) + it.native_growth
    return Table(f"Still live: {pretty(nbytes)}", _LINES, rows, heap_notes(it.nrt)).shortened()


_LINES = "line", "library", "size", "blocks"


def _line_rows(groups: Sequence[Group]) -> list[tuple[str, ...]]:
    return [
        (g.line or "(allocated earlier)", g.library, pretty(g.nbytes), f"{g.blocks:,}")
        for g in groups
    ]


def holders(found: Sequence[Holder]) -> list[Table]:
    rows = [(h.name, pretty(h.nbytes), h.library, _some(h.other_names)) for h in found[:MOST_ROWS]]
    rest = found[MOST_ROWS:]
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
