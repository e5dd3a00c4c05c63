"""Published programs, by themselves and under `bridges run`."""

from __future__ import annotations

import importlib.util
import statistics
from typing import Any

from bridges._cli.bench import published
from bridges._cli.console import in_new_processes, progress
from bridges._reports.table import Table
from bridges._sizes import pretty

_ROUNDS = 3


def _figures(runs: list[Any]) -> tuple[str, str]:
    seconds, peak = (statistics.median(run[key] for run in runs) for key in ("seconds", "peak"))
    return f"{seconds * 1e3:,.0f} ms", pretty(int(peak))


def _row(name: str) -> tuple[str, ...]:
    alone = published.__name__, name
    under_us = "bridges", "run", "-m", *alone
    with progress(f"Running {name}"):
        runs = in_new_processes([alone, under_us] * _ROUNDS)
    is_same = all(run["result"] == runs[0]["result"] for run in runs)
    return name, *_figures(runs[::2]), *_figures(runs[1::2]), "yes" if is_same else "NO"


def measure() -> list[Table]:
    found = [name for name in published.PROGRAMS if importlib.util.find_spec(name)]
    notes = [f"To add {name}: pip install {name}" for name in published.PROGRAMS.keys() - found]
    columns = "", "time", "peak", "time under bridges run", "peak under it", "same results"
    return [Table("Published programs", columns, [_row(name) for name in found], notes)]
