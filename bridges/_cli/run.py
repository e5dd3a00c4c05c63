"""`bridges run`."""

from __future__ import annotations

import argparse
import runpy
import sys
import traceback
from html import escape
from pathlib import Path
from typing import Any

from bridges import _install
from bridges._insight import html, plot, tables, text
from bridges._insight.records import Trace
from bridges._insight.tracking import track


def main(arguments: argparse.Namespace) -> int:
    argv = arguments.script[arguments.script[0] == "--" :]
    # Absolute, since the script may change directory.
    report = arguments.report and Path(arguments.report).expanduser().absolute()
    try:
        _check_paths(Path(argv[0]), report)
        _install.install(arguments.pool, limit=arguments.limit)
    except ValueError as error:
        print(f"bridges run: {error}", file=sys.stderr)
        return 2
    sys.argv = argv
    sys.path.insert(0, str(Path(argv[0]).resolve().parent))
    with track() as tracker:
        code, _variables = _execute(argv[0])  # kept, so that the summary shows what was live
    trace = tracker._trace()
    parts = [t for now in _install.snapshots() for t in tables.snapshot(now)]
    parts += tables.trace(trace)
    sys.stdout.flush()
    print(f"\n{text.render(parts)}", file=sys.stderr)
    if report:
        _write(report, " ".join(argv), parts, trace)
    return code


def _check_paths(script: Path, report: Path | None) -> None:
    """Before the script runs, so that a typing mistake does not cost its run."""
    if not script.is_file():
        raise ValueError(f"there is no script {str(script)!r}")
    if report is None:
        return
    if report.is_dir() or not report.parent.is_dir():
        raise ValueError(f"--report needs a file in a folder that exists, not {str(report)!r}")
    if report.suffix == ".py" or (report.exists() and report.samefile(script)):
        raise ValueError(f"--report would overwrite the script {str(report)!r}; name an .html file")


def _execute(script: str) -> tuple[int, Any]:
    """The exit code that Python would give, and whatever holds the script's variables."""
    try:
        return 0, runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0, stop
        print(stop.code, file=sys.stderr)
        return 1, stop
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1, error


def _write(report: Path, command: str, parts: list[tables.Table], trace: Trace) -> None:
    picture = html.picture(plot.png_base64(trace)) if plot.available() else escape(plot.HOW_TO_GET)
    page = html.page(f"GPU memory of {command}", html.render(parts) + picture)
    try:
        report.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:  # the script's exit code still stands
        print(f"bridges run: the report was not written: {error}", file=sys.stderr)
    else:
        print(f"\nReport: {text.printable(str(report))}", file=sys.stderr)
