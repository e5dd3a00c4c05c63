"""What the long commands share: progress, and measuring in a process of its own."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from bridges._cuda import api
from bridges._cuda.context import gpus
from bridges.errors import StateError

_MOST_STARTED = 6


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

    Each must call `wait_for_turn` before it uses the GPU. The next few are started early, since
    their imports take longer than their work.
    """
    started: collections.deque[subprocess.Popen[str]] = collections.deque()
    commands = ([sys.executable, "-m", *arguments] for arguments in runs)
    results = []
    try:
        for arguments in runs:
            for command in itertools.islice(commands, _MOST_STARTED - len(started)):
                pipe = subprocess.PIPE
                started.append(
                    subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
                )
            output, errors = started[0].communicate()
            if started.popleft().returncode:
                raise StateError(f"{' '.join(arguments)} failed:\n{errors.strip()}")
            results.append(json.loads(output.splitlines()[-1]))
    finally:
        for process in started:
            process.kill()
            process.communicate()
    return results


def wait_for_turn() -> None:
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
