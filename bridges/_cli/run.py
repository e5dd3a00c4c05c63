"""`bridges run`."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import runpy
import sys
import threading
import types
from pathlib import Path

import wrapt

from bridges._api import install as _install
from bridges._base.packages import LIBRARIES, plain
from bridges._inspect import plot, tables
from bridges._inspect.tracking import Tracker, track
from bridges._libraries import session
from bridges._reports import html, text
from bridges._reports.snapshot import snapshot_tables
from bridges._reports.table import Table
from bridges.errors import BridgesError, DriverError


class _Session:
    """Installs when the script first imports a GPU library, so that "auto" sees which that is."""

    def __init__(self, pool: str, limit: str | None) -> None:
        _install.checked_options(pool, limit)
        if (library := LIBRARIES.get(plain(pool))) and not library.installed():
            raise ValueError(f"--pool {pool} needs a package: pip install {library.pip_name}")
        self._pool, self._limit = pool, limit
        self.tracker: Tracker | None = None
        self._begun = False
        session.watch()
        if plain(pool) == "driver":
            self._begin(None)  # PyTorch shares this pool only if it is installed before the import.
        for library in LIBRARIES.values():
            wrapt.register_post_import_hook(self._begin, library.module)

    def _begin(self, _: object) -> None:
        if not self._begun:
            self._begun = True
            try:
                _install.install(self._pool, limit=self._limit)
            except BridgesError as error:  # The script would blame its own import.
                raise SystemExit(f"bridges run: {error}") from None
            self.tracker = track().__enter__()


def main(arguments: argparse.Namespace) -> int:
    argv = arguments.script[arguments.script[0] == "--" :]
    # Absolute, since the script may change directory.
    report = arguments.report and Path(arguments.report).expanduser().absolute()
    script = None if arguments.is_module else Path(argv[0])
    sys.path.insert(0, str(Path.cwd() if script is None else script.resolve().parent))
    try:
        _check_program(argv[0], script)
        if report:
            _check_report(report, script)
        bridge = _Session(arguments.pool, arguments.limit)
    except (ValueError, OSError) as error:
        print(text.printable(f"bridges run: {error}"), file=sys.stderr)
        return 2
    sys.argv, process = list(argv), os.getpid()
    code = _execute(argv[0] if script is None else script.absolute())
    if os.getpid() == process:
        try:
            _summarize(bridge, " ".join(argv), report)
        except Exception as error:  # The script's exit code still stands.
            _say(f"bridges run: the summary failed: {error}")
    return code


def _say(message: str) -> None:
    with contextlib.suppress(ValueError):  # The script has closed it.
        sys.stdout.flush()
    print(message, file=sys.__stderr__)


def _summarize(bridge: _Session, command: str, report: Path | None) -> None:
    parts, picture = [Table("The script put no GPU library on the pool.")], ""
    if bridge.tracker is not None:
        bridge.tracker.__exit__()
        trace, parts = bridge.tracker._trace(), []
        with contextlib.suppress(DriverError):  # After a kernel's fault, only the trace is left.
            parts += [table for now in _install.snapshots() for table in snapshot_tables(now)]
        parts += tables.trace(trace)
        picture = plot.as_html(trace) if report else ""
    _say(f"\n{text.render(parts)}")
    if report:
        page = html.page(f"GPU memory of {command}", html.render(parts) + picture)
        report.write_text(page, encoding="utf-8", errors="backslashreplace")
        _say(f"\nReport: {text.printable(str(report))}")


def _check_program(name: str, script: Path | None) -> None:
    if script is not None and not script.is_file():
        raise ValueError(f"there is no script {name!r}")
    # Looking further would import the package, and so run some of the program.
    package = name.partition(".")[0]
    if script is None and not (package and importlib.util.find_spec(package)):
        raise ValueError(f"there is no module {name!r}")


def _check_report(report: Path, script: Path | None) -> None:
    """This comes before the script runs, so that a typing mistake does not cost its run."""
    if report.is_dir() or not report.parent.is_dir():
        raise ValueError(f"--report needs a file in a folder that exists, not {str(report)!r}")
    is_new = not report.exists()
    if report.suffix == ".py" or (script and not is_new and report.samefile(script)):
        raise ValueError(f"--report would overwrite the script {str(report)!r}; name an .html file")
    try:
        report.open("a").close()
    except OSError as error:
        raise ValueError(f"--report cannot write {str(report)!r}: {error.strerror}") from None
    if is_new:
        report.resolve().unlink()


def _execute(program: Path | str) -> int:
    """Run it as Python would: as `__main__` for good, and until its threads have ended."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        try:
            if isinstance(program, str):
                runpy._run_module_as_main(program)  # type: ignore[attr-defined]
            else:
                module.__file__ = name = str(program)
                exec(compile(program.read_bytes(), name, "exec", dont_inherit=True), vars(module))
            code = 0
        except (Exception, KeyboardInterrupt) as error:
            error.__traceback__ = frames = error.__traceback__ and error.__traceback__.tb_next
            sys.excepthook(type(error), error, frames)
            code = 130 if isinstance(error, KeyboardInterrupt) else 1
    except SystemExit as stop:
        code = stop.code or 0 if isinstance(stop.code, int | None) else 1
        if not isinstance(stop.code, int | None):
            _say(str(stop.code))
    threading._shutdown()  # type: ignore[attr-defined]  # This also ends open executors.
    return code
