"""Reports as plain text."""

from __future__ import annotations

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from bridges._base.sizes import pretty
from bridges._reports.table import Table

_BAR_WIDTH = 48
_GLYPHS = {
    "live": "#",
    "held": "+",
    "idle": "=",
    "outside the pool": "@",
    "caches": "~",
    "rest of process": "%",
    "other processes": "x",
    "other": ":",
    "free": ".",
}


def printable(text: str) -> str:
    """With control characters spelled out, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def render(parts: Iterable[Table]) -> str:
    return "\n\n".join(map(_one, parts))


def _one(table: Table) -> str:
    lines = [printable(table.title)]
    if any(nbytes for _, nbytes in table.bar):
        lines.append(_bar(table.bar))
        lines.append("  ".join(f"{_GLYPHS[name]} {name} {pretty(n)}" for name, n in table.bar))
    if table.rows:
        grid = RichTable(box=box.MARKDOWN, show_edge=False, pad_edge=False)
        for index, column in enumerate(table.columns):
            numeric = table.is_numeric(index)
            grid.add_column(column, justify="right" if numeric else "left", overflow="fold")
        for row in table.rows:
            grid.add_row(*map(printable, row))
        out = io.StringIO()
        Console(
            file=out, width=240, color_system=None, markup=False, emoji=False, force_jupyter=False
        ).print(grid)
        lines += [line.rstrip() for line in out.getvalue().splitlines()]
    return "\n".join([*lines, *map(printable, table.notes)])


def _bar(parts: Sequence[tuple[str, int]]) -> str:
    total = sum(nbytes for _, nbytes in parts)
    cells = (_GLYPHS[name] * max(n > 0, round(n / total * _BAR_WIDTH)) for name, n in parts)
    return f"[{''.join(cells)}]"
