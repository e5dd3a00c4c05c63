"""Published programs: by themselves, after a plain `install()`, and under `bridges run`.

Run as a module, this installs the pool and then runs one of them.
"""

from __future__ import annotations

import importlib.util
import runpy
import statistics
from typing import Any

import bridges
from bridges._cli.bench import published
from bridges._cli.console import in_new_processes, progress
from bridges._reports.table import Table

_ROUNDS = 3
# For each set-up, the module and the arguments that come before the name of the program.
_SETUPS = {
    "defaults": (published.__name__,),
    "install()": (__name__,),
    "bridges run": ("bridges", "run", "-m", published.__name__),
}


def _figures(runs: list[Any], expected: Any) -> tuple[str, ...]:
    seconds = statistics.median(run["seconds"] for run in runs)
    is_same = all(run["result"] == expected for run in runs)
    return f"{seconds * 1e3:,.0f} ms", "yes" if is_same else "NO"


def _rows(name: str) -> list[tuple[str, ...]]:
    with progress(f"Running {name}"):
        runs = in_new_processes([(*command, name) for command in _SETUPS.values()] * _ROUNDS)
    return [
        (name, setup, *_figures(runs[place :: len(_SETUPS)], runs[0]["result"]))
        for place, setup in enumerate(_SETUPS)
    ]


def measure() -> list[Table]:
    found = [name for name in published.PROGRAMS if importlib.util.find_spec(name)]
    notes = [f"To add {name}: pip install {name}" for name in published.PROGRAMS.keys() - found]
    rows = [row for name in found for row in _rows(name)]
    return [Table("Published programs", ("", "set-up", "time", "same results"), rows, notes)]


if __name__ == "__main__":
    bridges.install()
    runpy.run_path(published.__file__, run_name="__main__")
