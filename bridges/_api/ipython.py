"""`%load_ext bridges`, `%gpumem` and `%%gpumem`."""

from __future__ import annotations

import ast
import builtins
import contextlib
import gc
import importlib
import inspect
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

from bridges._api import checkup, pausing
from bridges._api import install as _install
from bridges._base.sizes import pretty
from bridges._cuda import api
from bridges._inspect import plot, tables
from bridges._inspect.holders import holders
from bridges._inspect.search import findings
from bridges._inspect.search.frames import frame_locals
from bridges._inspect.search.roots import LAST_ERROR, recent_outputs, stored_tracebacks
from bridges._inspect.tracking import track
from bridges._pool.recovery import drain_all
from bridges._reports import card, html, text
from bridges._reports.snapshot import snapshot_tables
from bridges._reports.table import Table

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Report:
    def __init__(self, parts: list[Table], picture: str = "") -> None:
        self._parts, self._picture = parts, picture

    def __repr__(self) -> str:
        return text.render(self._parts)

    def _repr_html_(self) -> str:
        return html.render(self._parts) + self._picture


def load_ipython_extension(shell: Any) -> None:
    usage_error = importlib.import_module("IPython.core.error").UsageError
    display = importlib.import_module("IPython.display").display

    def gpumem(line: str, cell: str | None = None) -> Any:
        """Show what holds GPU memory.

        %gpumem         every part of each card in use, and the names that hold memory
        %gpumem free    drop what the output history and stored tracebacks hold, then trim
        %gpumem doctor  check the installation, and which libraries are on the pool
        %gpumem pause   move all that this process has on its cards to the host
        %gpumem resume  bring it back; a time, such as 30s, limits the wait for room
        %%gpumem        run the cell, and show its peak, what it left live, and a plot
        """
        word = line.partition("#")[0].strip().lower()
        if cell is not None and not word:
            if shell.should_run_async(cell, transformed_cell=shell.transform_cell(cell)):
                raise usage_error("%%gpumem cannot await; use `with bridges.track()` in the cell")
            return _run_cell(shell, cell, display)
        if cell is None and word == "pause":
            pausing.pause()
            return None
        if cell is None and word.split()[:1] == ["resume"]:
            pausing.resume(word.removeprefix("resume").strip() or None)
            return None
        if cell is not None or word not in commands:
            raise usage_error(f"gpumem does not know {word!r}: see %gpumem?")
        return display(_Report(commands[word]()))

    commands: dict[str, Callable[[], list[Table]]] = {
        "": _overview,
        "free": lambda: _free(shell),
        "doctor": lambda: [checkup.table()],
    }
    if _install.current_pool() is None:
        _install.install()
    shell.register_magic_function(gpumem, "line_cell")
    if _after_cell not in shell.events.callbacks["post_run_cell"]:
        shell.events.register("post_run_cell", _after_cell)


def _after_cell(_: object) -> None:
    """With no wait, so that a cell which leaves kernels running still returns at once."""
    if not api.is_paused:
        drain_all(wait=False, with_pinned=False)


def _overview() -> list[Table]:
    snapshots = _install.snapshots() or [_install.snapshot()]
    parts = [table for now in snapshots for table in snapshot_tables(now)]
    return parts if api.is_paused else parts + tables.holders(holders())


def _run_cell(shell: Any, cell: str, display: Any) -> Any:
    """As `%%time` does: errors propagate, and a last expression is the cell's value."""
    # So that line numbers match, the magic's own line and the blank ones after it are put back.
    skipped = 1 + cell[: len(cell) - len(cell.lstrip())].count("\n")
    source = "\n" * skipped + shell.transform_cell(cell)
    number = len(shell.history_manager.input_hist_raw) - 1
    filename = shell.compile.cache(source, number, raw_code=source)
    tree = shell.transform_ast(shell.compile.ast_parse(source, filename))
    shown = tree.body and not shell.displayhook.semicolon_at_end_of_expression(source)
    last = tree.body.pop() if shown and isinstance(tree.body[-1], ast.Expr) else None
    tracker = track()
    try:
        with tracker:
            exec(shell.compile(tree, filename, "exec"), shell.user_global_ns, shell.user_ns)
            if last is None:
                return None
            value = shell.compile(ast.Expression(last.value), filename, "eval")
            return eval(value, shell.user_global_ns, shell.user_ns)
    finally:
        if (trace := tracker._final) is not None:
            display(_Report(tables.trace(trace), plot.as_html(trace)))


def _free(shell: Any) -> list[Table]:
    before = _in_arrays()
    dropped = _drop_outputs(shell) + _drop_tracebacks(shell)
    gc.collect()
    returned = _install.trim()
    title = f"Freed {pretty(max(0, before - _in_arrays()))}; the card got back {pretty(returned)}"
    note = f"Dropped {', '.join(dropped)}." if dropped else "No output or traceback held any."
    return [Table(title, notes=[note])]


def _in_arrays() -> int:
    parts = (part for now in _install.snapshots() for part in now.card)
    return sum(part.nbytes for part in parts if part._kind in (card.LIVE, card.ARRAYS))


def _holds_gpu_memory(thing: object) -> bool:
    return findings.kept_by(iter([("", thing)])) > 0


def _drop_outputs(shell: Any) -> list[str]:
    history, hook = shell.history_manager.output_hist, shell.displayhook
    numbers = [number for number, value in list(history.items()) if _holds_gpu_memory(value)]
    for number in numbers:
        _unbind(shell, f"_{number}", history.pop(number))
    for name, value in recent_outputs(shell):
        if _holds_gpu_memory(value):
            _unbind(shell, name, value)
            if getattr(hook, name) is value:
                setattr(hook, name, "")
    if _holds_gpu_memory(getattr(shell.last_execution_result, "result", None)):
        shell.last_execution_result.result = None
    return [f"Out[{number}]" for number in numbers]


def _unbind(shell: Any, name: str, value: object) -> None:
    """Remove a name that IPython gave to an output, unless the user has reused it."""
    if shell.user_ns_hidden.get(name) is value:
        for namespace in (shell.user_ns, shell.user_ns_hidden):
            if namespace.get(name) is value:
                del namespace[name]
    if vars(builtins).get(name) is value:
        del vars(builtins)[name]


def _drop_tracebacks(shell: Any) -> list[str]:
    stored = [thing for _, thing in stored_tracebacks()]
    if not _holds_gpu_memory(stored):
        return []
    for name in LAST_ERROR:
        vars(sys).pop(name, None)
    shell.InteractiveTB.tb = None
    if shell.last_execution_result is not None:
        shell.last_execution_result.error_in_exec = None
    # IPython's formatters keep frames in caches of their own, so the frames are emptied too.
    for thing in stored:
        start = thing if isinstance(thing, types.TracebackType) else thing.__traceback__
        for frame, _ in traceback.walk_tb(start):
            if not frame.f_code.co_flags & _RESUMABLE:  # Clearing one of those would end it.
                with contextlib.suppress(RuntimeError):  # It is still running.
                    frame.clear()
                frame_locals(frame)
    return ["the stored traceback"]
