"""Telling which frees would have waited for the device without us.

Numba's own manager queues its frees, and waits for the device whenever it empties that queue. A
program can rely on the other frees not to wait. So we count as it does, and wait only in its turn.
"""

from __future__ import annotations

# By default, Numba empties its queue when that has more than ten frees or a fifth of the card.
NUMBAS_COUNT, NUMBAS_SHARE = 10, 5


class Turns:
    """The device's lock guards `is_turn`."""

    def __init__(self, card_bytes: int) -> None:
        self.most_frees, self.most_bytes = NUMBAS_COUNT, card_bytes // NUMBAS_SHARE
        self._frees = self._nbytes = 0

    def is_turn(self, nbytes: int, is_deferred: bool) -> bool:
        """Count a free, and return whether Numba would wait in it."""
        self._frees += 1
        self._nbytes += nbytes
        if is_deferred or (self._frees <= self.most_frees and self._nbytes <= self.most_bytes):
            return False
        self._frees = self._nbytes = 0
        return True
