"""Waiting until the cards have room for us. A restore that runs out may never recover."""

from __future__ import annotations

import dataclasses
import sys
import time

from bridges._base.sizes import MIB, pretty
from bridges._cuda import processes
from bridges._reports.text import printable
from bridges.errors import StateError

SECONDS_TO_SETTLE, _SECONDS_BETWEEN_LOOKS = 0.75, 0.05
_LEAST_MARGIN, _SHARE_AS_MARGIN = 512 * MIB, 20


@dataclasses.dataclass
class Seat:
    """What we had on one card, and what was free there beside it."""

    device: int
    nbytes: int
    free_beside: int

    def needed(self) -> int:
        """A process that had nearly filled the card must still be able to come back."""
        margin = max(_LEAST_MARGIN, self.nbytes // _SHARE_AS_MARGIN)
        return self.nbytes + min(margin, self.free_beside // 2)


class Watch:
    """One wait. It lasts `timeout` seconds at most."""

    def __init__(self, seats: list[Seat], timeout: float | None) -> None:
        self._seats = seats
        self._began = time.monotonic()
        self._timeout = timeout
        self._free = {seat.device: processes.free_bytes(seat.device) for seat in seats}
        self._grew_at = dict.fromkeys(self._free, self._began)
        self._said = ""

    def has_room(self) -> bool:
        """If not, this naps before it answers, or raises at the timeout."""
        obstacles = [obstacle for seat in self._seats if (obstacle := self._obstacle(seat))]
        if not obstacles:
            return True
        waited, line = time.monotonic() - self._began, "; ".join(obstacles)
        if self._timeout is not None and waited >= self._timeout:
            raise StateError(
                f"{line}. This process is still paused, and has lost nothing. Call resume() again."
            )
        if waited > 2 * SECONDS_TO_SETTLE and not self._said:
            self._said = line
            print(f"bridges: waiting to resume: {line}. Ctrl-C stops the wait.", file=sys.stderr)
        time.sleep(_SECONDS_BETWEEN_LOOKS)
        return False

    def _obstacle(self, seat: Seat) -> str:
        device, now = seat.device, time.monotonic()
        free, others = processes.free_bytes(device), processes.on(device)
        if free < self._free[device]:
            self._grew_at[device] = now
        self._free[device] = free
        has_grown = self._grew_at[device] > self._began
        is_settling = (has_grown or others) and now - self._grew_at[device] < SECONDS_TO_SETTLE
        if free >= seat.needed() and not is_settling:
            return ""
        names = [
            f"process {it.pid} {it.program}".strip() + f" has {pretty(it.nbytes)}" for it in others
        ]
        who = f" ({printable(', '.join(names))})" if names else ""
        if free >= seat.needed():
            return f"others' use of GPU {device} may still be growing{who}"
        return f"GPU {device} has {pretty(free)} free, and we need {pretty(seat.needed())}{who}"
