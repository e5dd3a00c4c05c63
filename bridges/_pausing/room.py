"""Waiting until the cards have room for us. A restore that runs out may never recover."""

from __future__ import annotations

import contextlib
import fcntl
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from bridges._base.sizes import GIB, MIB, pretty
from bridges._cuda import presence, processes
from bridges._reports.card import NEIGHBOUR, UNKNOWN
from bridges._reports.snapshot import Snapshot
from bridges._reports.text import printable
from bridges.errors import StateError

SECONDS_TO_SETTLE, _SECONDS_BETWEEN_LOOKS = 0.75, 0.05
_LEAST_MARGIN, _SHARE_AS_MARGIN = 512 * MIB, 20
_FOR_A_CONTEXT = GIB  # This is a guess, for where NVML does not say which process we are.

Result = TypeVar("Result")


class Seat:
    """What we have on one card before a pause, and what is free there beside it."""

    def __init__(self, now: Snapshot) -> None:
        self.device = now.device
        self.free_beside, listed = processes.room_on(now.device)
        self._listed = {each.pid: each.nbytes for each in listed}
        known = sum(part.nbytes for part in now.card if part._kind not in (NEIGHBOUR, UNKNOWN))
        unknown = sum(part.nbytes for part in now.card if part._kind == UNKNOWN)
        self.nbytes = self._listed.get(os.getpid(), known + min(unknown, _FOR_A_CONTEXT))

    def measure(self) -> None:
        """We have paused. Under whatever id NVML knew us, we are the one that has left its list."""
        if os.getpid() not in self._listed:
            free, listed = processes.room_on(self.device)
            gone = [self._listed[pid] for pid in self._listed.keys() - {it.pid for it in listed}]
            # Another may have left it too, so the largest of the figures is the safe one.
            self.nbytes = max(free - self.free_beside, *(gone or [self.nbytes]))

    def needed(self) -> int:
        """A process that had nearly filled the card must still be able to come back."""
        margin = max(_LEAST_MARGIN, self.nbytes // _SHARE_AS_MARGIN)
        return self.nbytes + min(margin, self.free_beside // 2)


class Watch:
    """One wait. It lasts `timeout` seconds at most."""

    def __init__(self, seats: list[Seat], timeout: float | None) -> None:
        self._cards = [_Card(seat) for seat in seats]
        self._began, self._timeout = time.monotonic(), timeout
        self._has_spoken = False

    def try_in_turn(self, restore: Callable[[], Result]) -> Result | None:
        """Call `restore` if there is room. If not, nap and return None, or raise at the timeout."""
        if not (obstacles := self._obstacles()):  # One that has to wait must not keep the turn.
            with _turn() as is_ours:
                if is_ours and not (obstacles := self._obstacles()):
                    return restore()
        waited = time.monotonic() - self._began
        line = "; ".join(obstacles) or "another process is resuming"
        if self._timeout is not None and waited >= self._timeout:
            raise StateError(
                f"{line}. This process is still paused, and has lost nothing. Call resume() again."
            )
        if waited > 2 * SECONDS_TO_SETTLE and not self._has_spoken:
            self._has_spoken = True
            print(f"bridges: waiting to resume: {line}.", file=sys.stderr)
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        return None

    def _obstacles(self) -> list[str]:
        try:
            return [obstacle for card in self._cards if (obstacle := card.obstacle())]
        except StateError:  # It answered before the pause, so it may well do so again.
            return ["NVML does not answer"]


class _Card:
    """What we have seen of one card since its processes last changed."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._pids: set[int] = set()
        self._since = time.monotonic()
        self._looks: list[tuple[float, int]] = []  # Each is a moment, and what was then free.

    def obstacle(self) -> str:
        device, needed = self._seat.device, self._seat.needed()
        (free, others), now = processes.room_on(device), time.monotonic()
        if (pids := {other.pid for other in others}) != self._pids:
            self._pids, self._since, self._looks = pids, now, []
        recent = [look for look in self._looks if look[0] >= now - SECONDS_TO_SETTLE]
        self._looks = recent or self._looks[-1:]  # NVML may take longer than that to answer.
        self._looks.append((now, free))
        names = [
            f"process {it.pid} {it.program}".strip() + f" has {pretty(it.nbytes)}" for it in others
        ]
        who = f" ({printable(', '.join(names))})" if names else ""
        if free < needed:
            return f"GPU {device} has {pretty(free)} free, and we need {pretty(needed)}{who}"
        if (others and now < self._since + SECONDS_TO_SETTLE) or self._has_a_new_low(now):
            return f"others' use of GPU {device} may still be growing{who}"
        return ""

    def _has_a_new_low(self, now: float) -> bool:
        """A process that allocates and frees in a loop is not growing."""
        middle = now - SECONDS_TO_SETTLE / 2
        earlier = [free for at, free in self._looks if at < middle]
        return min(free for _, free in self._looks) < min(earlier, default=0)


@contextlib.contextmanager
def _turn() -> Iterator[bool]:
    """Two paused processes would see the same room. All users of the GPUs can lock this file."""
    path = presence.DEVICE_FILES / "nvidiactl"
    with path.open("rb", buffering=0) if path.exists() else contextlib.nullcontext() as file:
        try:
            if file is not None:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = True
        except BlockingIOError:
            is_ours = False
        yield is_ours
