"""`pause()` and `resume()`."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import importlib
import re
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bridges._api import install
from bridges._base import sites
from bridges._base.packages import simulated
from bridges._base.sizes import parse_seconds, pretty
from bridges._cuda import api
from bridges._cuda.checkpoint import Checkpoint
from bridges._pausing import obstacles, room
from bridges._pausing.stillness import Stillness, is_ours
from bridges._pool.pool import snapshots_at_pause
from bridges._pool.streams import streams_of
from bridges._pool.ticker import in_background
from bridges._reports.snapshot import Snapshot
from bridges.errors import DriverError, StateError

_RESUMES = re.compile(r"(?:\bbridges\.|(?<![\w.]))resume\(")


@dataclasses.dataclass
class _Pause:
    seats: list[room.Seat]
    checkpoint: Checkpoint
    stillness: Stillness


_changing = threading.RLock()  # This guards `_pause`.
_pause: _Pause | None = None


def pause() -> int:
    """Move all that this process has on its cards to the host, and return the bytes that moved.

    If that cannot succeed, this raises and the process goes on as it was. Arrays keep their values
    and addresses. The next use of the GPU resumes, and so does `resume()`.
    """
    devices = api.devices_in_use() if _pause is None and not simulated() else []
    if not devices:
        return _say("This process has nothing on a GPU", 0)
    obstacles.check_driver()
    obstacles.check_work(devices)
    install.trim()
    for device in devices:
        streams_of[device].waits.for_all()
    snapshots = {device: install.snapshot(device) for device in devices}
    seats = [room.Seat(now) for now in snapshots.values()]
    obstacles.check_memory(devices, sum(seat.nbytes for seat in seats))
    sites.on_shell_event("pre_run_cell", _before_cell)
    nbytes = _uninterrupted(_leave, seats, snapshots, api.current_device())
    return _say(f"Paused: {pretty(nbytes)} moved to the host", nbytes)


def resume(timeout: float | str | None = None) -> int:
    """Bring back what `pause()` moved, and return the bytes.

    It waits until the cards have room, and others' use of them has stopped growing. After `timeout`
    seconds it raises. That, or Ctrl-C, leaves the process paused and whole.
    """
    seconds = None if timeout is None else timeout and parse_seconds(timeout, "timeout")
    if _pause is None:
        return _say("This process is not paused", 0)
    return _resume("", None if seconds is None else float(seconds))


def _resume(reason: str, timeout: float | None = None) -> int:
    with _changing:  # The pause may still be beginning.
        paused = _pause
    if paused is None:
        return 0
    watch, kept = room.Watch(paused.seats, timeout), None
    while kept is None:
        if _pause is not paused:  # Another thread was first.
            return 0
        kept = watch.try_in_turn(lambda: _uninterrupted(_come_back, paused))
    kept.clear()
    nbytes = sum(seat.nbytes for seat in paused.seats)
    return _say(f"Resumed{reason and f', since {reason}'}: {pretty(nbytes)} moved back", nbytes)


def _uninterrupted(step: Callable[..., Any], *args: Any) -> Any:
    """No signal handler runs in another thread, and leaving the block waits for that thread."""
    main = threading.main_thread()
    if threading.current_thread() is not main or not main.is_alive():  # The second is at exit.
        return step(*args)
    with ThreadPoolExecutor(1, "bridges") as thread:
        return thread.submit(step, *args).result()


def _leave(seats: list[room.Seat], snapshots: dict[int, Snapshot], current: int) -> int:
    global _pause
    with in_background, _changing:
        if _pause is not None:
            return 0
        stillness, checkpoint = Stillness(_resume), Checkpoint(_on_use)
        _pause = paused = _Pause(seats, checkpoint, stillness)
        try:
            checkpoint.make()
        except (DriverError, MemoryError) as error:
            with contextlib.suppress(StateError):  # If this fails too, `resume` can try again.
                _come_back(paused)
            remedy = "Let other threads finish their work on the GPU, and see `bridges doctor`."
            raise obstacles.refusal(f"the driver refused ({error})", remedy) from None
        stillness.watcher.start()
        for device, now in snapshots.items():
            snapshots_at_pause[device] = dataclasses.replace(now, _is_paused=True)
        snapshots_at_pause[None] = snapshots_at_pause.get(current) or snapshots_at_pause[device]
        for seat in seats:
            with contextlib.suppress(StateError):  # Then the figure from before the pause stands.
                seat.measure()
        return sum(seat.nbytes for seat in seats)


def _come_back(paused: _Pause) -> list[object] | None:
    global _pause
    with _changing:
        if _pause is not paused:
            return None
        try:
            paused.checkpoint.restore()
        except (DriverError, MemoryError) as error:
            raise StateError(
                f"the driver could not resume this process ({error}). It is still paused. Save "
                "what is on the host, and try resume() again once the card is free."
            ) from None
        _pause = None
        snapshots_at_pause.clear()
        return paused.stillness.end()


def _on_use() -> None:
    """Some code of ours is about to call the driver."""
    if is_ours(threading.current_thread()):
        raise DriverError("this process is paused")
    _resume("the program needs the GPU")


def _before_cell(cell: Any) -> None:
    """A cell of `%gpumem` lines needs no GPU, and one that resumes may set its own timeout."""
    lines = [line.strip() for line in cell.raw_cell.splitlines()]
    code = "\n".join(line for line in lines if line and not line.startswith(("#", "%gpumem")))
    if _pause is not None and code and not _RESUMES.search(code):
        try:
            _resume("a cell is about to run")
        except (KeyboardInterrupt, StateError) as error:
            sites.shell().ast_transformers.append(_Rejection(error))


class _Rejection(ast.NodeTransformer):
    """Keeps one cell from running. IPython would run it in spite of an error in its hook."""

    def __init__(self, error: BaseException) -> None:
        self._cause = str(error) or "the wait was interrupted, and this process is still paused."

    def visit(self, node: ast.AST) -> Any:
        sites.shell().ast_transformers.remove(self)
        if _pause is None:  # This is a later cell, since that one had a syntax error.
            return node
        rejected = importlib.import_module("IPython.core.error").InputRejected
        raise rejected(f"this cell was not run: {self._cause}")


def _say(line: str, nbytes: int) -> int:
    print(f"bridges: {line}.", file=sys.stderr)
    return nbytes
