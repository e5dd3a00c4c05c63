"""Reports as HTML. Text takes the page's colour and greys are translucent, to suit any theme."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

from bridges._base.sizes import pretty
from bridges._reports.table import Table

_COLOURS = {
    "live": "#3b82f6",
    "held": "#f59e0b",
    "idle": "#14b8a6",
    "outside the pool": "#a855f7",
    "caches": "#84cc16",
    "rest of process": "#64748b",
    "other processes": "#ef4444",
    "other": "rgba(128,128,128,.65)",
    "free": "rgba(128,128,128,.2)",
}
_CELL = "padding:2px 16px 2px 0;border:0;border-bottom:1px solid rgba(128,128,128,.3)"


def render(parts: Iterable[Table]) -> str:
    style = "font:13px/1.5 system-ui,sans-serif;max-width:760px"
    return f'<div style="{style}">{"".join(map(_one, parts))}</div>'


def _one(table: Table) -> str:
    parts = [f'<div style="font-weight:600;margin:10px 0 4px">{escape(table.title)}</div>']
    if table.bar:
        parts.append(_bar(table.bar))
    if table.rows:
        rows = _row(table, table.columns, "th") + "".join(_row(table, r, "td") for r in table.rows)
        style = "border-collapse:collapse;margin:4px 0;font:inherit;color:inherit"
        parts.append(f'<table style="{style}">{rows}</table>')
    parts += [f'<div style="opacity:.75">{escape(note)}</div>' for note in table.notes]
    # The classes keep MathJax from reading dollar signs in names.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _row(table: Table, cells: Sequence[str], tag: str) -> str:
    def cell(column: int, content: str) -> str:
        align = "right;white-space:nowrap" if table.is_numeric(column) else "left"
        return f'<{tag} style="{_CELL};text-align:{align}">{escape(content)}</{tag}>'

    return f'<tr style="background:none">{"".join(map(cell, range(len(cells)), cells))}</tr>'


def _bar(parts: Sequence[tuple[str, int]]) -> str:
    total = sum(nbytes for _, nbytes in parts)
    segments = "".join(
        f'<div style="flex:{100 * n / total:.3f};min-width:2px;background:{_COLOURS[name]}"></div>'
        for name, n in parts
        if n
    )
    key = "".join(
        '<span style="margin-right:14px;white-space:nowrap"><span style="display:inline-block;'
        f'width:10px;height:10px;background:{_COLOURS[name]}"></span> {name} {pretty(n)}</span> '
        for name, n in parts
    )
    frame = "display:flex;height:16px;border-radius:3px;overflow:hidden;margin-bottom:4px"
    return f'<div style="{frame}">{segments}</div><div>{key}</div>'


def page(title: str, body: str) -> str:
    """One file that needs no other."""
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="color-scheme" content="light dark">'
        f"<title>{escape(title)}</title>"
        '<body style="font-family:system-ui,sans-serif;margin:2em">'
        f'<h1 style="font-size:18px">{escape(title)}</h1>{body}</body></html>'
    )
