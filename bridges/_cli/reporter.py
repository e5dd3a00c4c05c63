"""The report of `bridges run`. A process of its own makes it, so it comes however the job ends."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NoReturn

from bridges._api.recording import Record
from bridges._base.sizes import pretty
from bridges._inspect import journal, plot, tables
from bridges._reports import html, text
from bridges._reports.snapshot import snapshot_tables
from bridges._reports.table import Table

# A terminal or a scheduler may send these to every process of the job.
_FOR_THE_JOB = "SIGINT SIGTERM SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGXCPU".split()


class Reporter:
    """Make this before the script runs. It reports when this process ends or calls `finish`."""

    def __init__(self, command: str, report: Path | None, limits: dict[str, str]) -> None:
        self._command, self._report, self._limits = command, report, limits
        self.folder, self._main = Path(tempfile.mkdtemp(prefix="bridges-")), os.getpid()
        self._ended_at: dict[Path, int] = {}  # For each journal, the step after its process's end.
        self._running = (self.folder / "running").open("wb")
        fcntl.lockf(self._running, fcntl.LOCK_EX)
        os.set_inheritable(self._running.fileno(), True)  # The script may call `exec`.
        self._done, write_end = os.pipe()
        child = os.fork()
        if not child:
            self._watch()
        os.close(write_end)
        os.waitpid(child, 0)

    def finish(self) -> None:
        with contextlib.suppress(OSError):  # The script has closed all files.
            self._running.close()
            os.read(self._done, 1)

    def _watch(self) -> NoReturn:
        try:
            for name in _FOR_THE_JOB:
                signal.signal(getattr(signal, name), signal.SIG_IGN)
            if not os.fork():  # The script may wait for all its children, so this is not one.
                while journal.is_locked(self.folder / "running"):
                    self._look()
                    time.sleep(0.5 / journal.STEPS_IN_A_SECOND)
                self._look()
                self._summarize()
        except Exception as error:  # The script's exit status still stands.
            print(f"bridges run: the summary failed: {error}", file=sys.stderr, flush=True)
        finally:
            os._exit(0)

    def _look(self) -> None:
        for path in self.folder.glob("*.journal"):
            if path not in self._ended_at and path.with_suffix(".record").exists():
                if not journal.is_locked(path):
                    self._ended_at[path] = int(time.perf_counter() * journal.STEPS_IN_A_SECOND) + 1

    def _summarize(self) -> None:
        try:
            paths = sorted(self.folder.glob("*.record"), key=lambda path: int(path.stem))
            records = {int(path.stem): pickle.loads(path.read_bytes()) for path in paths}
            slots = {pid: self._slots_of(pid) for pid in records}
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)
        peaks = {pid: _peak(records[pid], slots[pid]) for pid in records}
        parts, picture = [Table("The script put no GPU library on the pool.")], ""
        if records:
            # The details are those of the process that had the most.
            pid = max(peaks, key=peaks.__getitem__)
            parts, trace = _details(records[pid]), records[pid].trace
            if list(records) != [self._main] or records[pid].snapshots is None:
                most = max(journal.peak_of_all(slots.values()), peaks[pid])
                when = ", when it last saved its lines" * (records[pid].snapshots is None)
                parts = [self._job(records, peaks, most), Table(f"Process {pid}{when}:"), *parts]
            picture = plot.as_html(trace) if self._report and trace else ""
        print(f"\n{text.render(parts)}", file=sys.stderr, flush=True)
        if self._report:
            page = html.page(f"GPU memory of {self._command}", html.render(parts) + picture)
            self._report.write_text(page, encoding="utf-8", errors="backslashreplace")
            print(f"\nReport: {text.printable(str(self._report))}", file=sys.stderr, flush=True)

    def _slots_of(self, pid: int) -> list[journal.Slot]:
        path = self.folder / f"{pid}.journal"
        slots = journal.read(path) if path.exists() else []
        return [*slots, (self._ended_at[path], 0, 0)] if path in self._ended_at else slots

    def _job(self, records: dict[int, Record], peaks: dict[int, int], most: int) -> Table:
        rows = []
        for pid, record in records.items():
            is_gone = self.folder / f"{pid}.journal" in self._ended_at or pid == self._main
            state = "ended" if record.snapshots is not None else "killed" if is_gone else "running"
            rows.append((f"{pid}: {record.name}", pretty(peaks[pid]), state))
        notes = [
            f"The {name} of {size} is for each process." for name, size in self._limits.items()
        ]
        return Table(f"The job's peak: {pretty(most)}", ("process", "peak", "state"), rows, notes)


def _peak(record: Record, slots: list[journal.Slot]) -> int:
    return max(journal.peak_of_all([slots]), record.trace.peak_bytes if record.trace else 0)


def _details(record: Record) -> list[Table]:
    parts = [table for now in record.snapshots or () for table in snapshot_tables(now)]
    return [*parts, *(tables.trace(record.trace) if record.trace else ())]
