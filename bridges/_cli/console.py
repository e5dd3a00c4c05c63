"""What the long commands share: progress, and measuring in a process of its own."""

from __future__ import annotations

import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from bridges._cuda import api
from bridges._cuda.context import gpus
from bridges.errors import StateError

_MOST_STARTED, _READY = 12, "Waiting for my turn."


@contextlib.contextmanager
def progress(step: str) -> Iterator[None]:
    """A spinner on a terminal, and otherwise a line, on stderr."""
    console = Console(stderr=True)
    if console.is_terminal:
        with console.status(Text(step), refresh_per_second=2):
            yield
    else:
        print(f"{step}...", file=sys.stderr, flush=True)
        yield


def in_new_process(module: str, *arguments: str) -> Any:
    """Run `module`, and return the JSON on its last line. An allocator cannot be fully undone."""
    return in_new_processes([(module, *arguments)])[0]


def in_new_processes(runs: Sequence[Sequence[str]]) -> list[Any]:
    """The same for several runs, one after the other. Each is a module and its arguments.

    Importing and compiling take longer than the work, so several do that at once. Each then calls
    `wait_for_turn`, and has the machine to itself for the rest.
    """
    starts = range(0, len(runs), _MOST_STARTED)
    return [result for start in starts for result in _in_turn(runs[start : start + _MOST_STARTED])]


def _in_turn(runs: Sequence[Sequence[str]]) -> list[Any]:
    results, pipe = [], subprocess.PIPE
    with contextlib.ExitStack() as stack:
        started: list[tuple[Any, Any]] = []
        for arguments in runs:
            errors = stack.enter_context(tempfile.TemporaryFile("w+"))
            command = [sys.executable, "-m", *arguments]
            child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True)
            started.append((stack.enter_context(child), errors))
            stack.callback(child.kill)
        early = [_until_ready(process) for process, _ in started]
        for arguments, (process, errors), lines in zip(runs, started, early, strict=True):
            lines += process.communicate()[0].splitlines()
            if process.returncode:
                errors.seek(0)
                raise StateError(f"{' '.join(arguments)} failed:\n{errors.read().strip()}")
            results.append(json.loads(lines[-1]))
    return results


def _until_ready(process: Any) -> list[str]:
    """What it prints until it waits for its turn, or ends."""
    return list(itertools.takewhile(lambda line: _READY not in line, process.stdout))


def wait_for_turn() -> None:
    print(_READY, flush=True)
    sys.stdin.read()


class CardPeak:
    """How far the card's free memory falls inside the block, sampled each millisecond.

    It is read from the driver, so it counts every library alike, and other processes too.
    """

    nbytes = 0

    def __enter__(self) -> CardPeak:
        self._gpu, self._done = gpus[api.current_device()], threading.Event()
        with self._gpu.current():
            self._before = self._gpu.free_bytes()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self.sample()

    def sample(self) -> None:
        with self._gpu.current():
            used = self._before - self._gpu.free_bytes()
        self.nbytes = max(self.nbytes, used)

    def _watch(self) -> None:
        while not self._done.wait(0.001):
            self.sample()
