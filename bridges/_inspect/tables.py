"""The tables of a trace, of holders and of a cluster."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence

from bridges._base.sizes import pretty, total
from bridges._inspect.records import Holder, Trace
from bridges._reports.snapshot import NATIVE, Group, Snapshot, heap_notes
from bridges._reports.table import MOST_ROWS, Table

_FIGURES = "live", "held", "reserved", "peak", "limit"
# A name begins with a variable, an output or a note in brackets, maybe after the frame that has it.
_VARIABLE = re.compile(r"\(.*|Out\[\d+\]|(?:[^.\[]* -> )?(?:[^.\[]*\(\): )?[^.\[]+")
_INSIDE_A_MODULE = re.compile(r"\._(?:modules|parameters|buffers)\b")
_INSIDE = re.compile(rf"{_INSIDE_A_MODULE.pattern}|\[|\.grad(?:_fn)?$")
_STEP = re.compile(r"""\[(?:'[^']*'|"[^"]*"|[^\]])*\]|\.[^.\[]*|[^.\[]+""")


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
    """One row for each container, with the total of all that it holds."""
    by_container: dict[str, list[Holder]] = {}
    for holder in map(_by_its_module, found):
        by_container.setdefault(_outermost_container(holder.name), []).append(holder)
    groups = sorted(by_container.values(), key=_size, reverse=True)
    rows = [_holder_row(group) for group in groups[:MOST_ROWS]]
    rest = groups[MOST_ROWS:]
    notes = [f"{len(rest):,} more hold {pretty(sum(map(_size, rest)))}."] if rest else []
    title = "Holders" if found else "Nothing holds GPU memory"
    return [Table(title, ("name", "size", "arrays", "library", "also held by"), rows, notes)]


def _by_its_module(holder: Holder) -> Holder:
    """A weight is often nearer through the optimizer, but people look for it under its model."""
    names = holder.name, *holder.other_names
    best = next((name for name in names if "._parameters[" in name), holder.name)
    if _variable(holder.name) == holder.name:
        return holder
    others = tuple(name for name in names if name != best)
    return dataclasses.replace(holder, name=best, other_names=others)


def _variable(name: str) -> str:
    match = _VARIABLE.match(name)
    return match[0] if match else name


def _outermost_container(name: str) -> str:
    """The path up to the first index, or to a PyTorch module or a tensor with its gradient."""
    variable = _variable(name)
    return variable + _INSIDE.split(name[len(variable) :], maxsplit=1)[0]


def _size(group: list[Holder]) -> int:
    return sum(holder.nbytes for holder in group)


def _holder_row(group: list[Holder]) -> tuple[str, ...]:
    name = _container([holder.name for holder in group])
    if any(holder.name.endswith(".grad_fn") for holder in group) and len(group) > 1:
        name += ", with autograd graphs"
    libraries = ", ".join(sorted({holder.library for holder in group}))
    others = [other for holder in group for other in holder.other_names]
    if len(group) > 1:
        others = [*dict.fromkeys(map(_outermost_container, others))]
        others = [other for other in others if other != _outermost_container(group[0].name)]
    return name, pretty(_size(group)), f"{len(group):,}", libraries, _some(others)


def _container(names: list[str]) -> str:
    """The longest path that all the names begin with."""
    variable, steps = _variable(names[0]), []
    paths = (_STEP.findall(name[len(variable) :]) for name in names)
    for column in zip(*paths, strict=False):
        if len(set(column)) > 1:
            break
        steps.append(column[0])
    if len(set(names)) == 1:
        return names[0]
    return variable + _INSIDE_A_MODULE.split("".join(steps))[0]


def cluster(workers: Mapping[str, Snapshot]) -> Table:
    def figures(now: Snapshot) -> list[int | None]:
        return [getattr(now, f"{name}_bytes") for name in _FIGURES]

    def cells(amounts: list[int | None]) -> list[str]:
        return [*map(pretty, amounts[:-1]), "none" if amounts[-1] is None else pretty(amounts[-1])]

    def on_card(now: Snapshot) -> str:
        return "; ".join(f"{part.name} {pretty(part.nbytes)}" for part in now.card)

    rows = [(name, now.pool or "none", *cells(figures(now))) for name, now in workers.items()]
    if len(workers) > 1:
        columns = zip(*map(figures, workers.values()), strict=True)
        rows.append(("total", "", *cells([total(column) for column in columns])))
    # Workers may share a card, so its parts are not added up.
    notes = [f"The card of {name}: {on_card(now)}" for name, now in workers.items() if now.card]
    return Table(f"{len(workers)} worker(s)", ("worker", "pool", *_FIGURES), rows, notes)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
