"""Never growing beside idle memory.

When a large request makes a source grow, what is idle there did not fit, so it goes back to the
card first. That waits for the GPU, so it is done only in an allocation, and only where a fence
would be allowed.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from bridges._cuda.context import BesideCapture
from bridges._policy.device_pool import DevicePool

# Idle memory is not worth a trim if it is less than this share of the request, and small requests
# are not worth one until they have made the source grow by this share of what is idle.
_SHARE = 8
# A loop can need a trim at every turn, and would then spend its time in the driver. So trims are
# rationed, except for a request that is larger than any before it.
_MOST_IN_A_ROW, _SECONDS_FOR_ANOTHER = 3, 30.0

# Each of these gives a device what a library has freed, but left in a pool that is not our source.
neighbours: dict[str, Callable[[int], object]] = {}


class Growth:
    """Threads that race here cost at worst one trim more or less, so this takes no lock."""

    def __init__(self, pool: DevicePool) -> None:
        self._pool = pool
        self._largest = 0
        self._allowance, self._counted_at = float(_MOST_IN_A_ROW), time.monotonic()
        self._trims_seen = 0
        self._total_before: int | None = None

    def make_way(self, nbytes: int) -> None:
        """Called before a large request, and after small ones have met enough new slabs."""
        pool = self._pool
        if not pool.engine.held.safe:
            return
        pool.engine.fence(self._make_way, nbytes)
        if pool.supply.trims != self._trims_seen:
            self._trims_seen = pool.supply.trims
            pool.announce()  # A source may have replaced what a library reaches natively.

    def _make_way(self, _: object, nbytes: int) -> None:
        supply = self._pool.supply
        source = supply.present()
        large = source.terms.large_bytes
        if supply.trims != self._trims_seen:  # The user has trimmed, so growing again is no loop.
            self._allowance, self._total_before = _MOST_IN_A_ROW, None
        is_record, self._largest = nbytes > self._largest, max(nbytes, self._largest)
        usage = source.usage()
        idle, total = usage.idle_bytes(), usage.total_bytes() or 0
        # A slab that is new to us may be an old one of the library's, so the total must agree.
        grown = min(source.new_slab_bytes, total - (self._total_before or 0))
        has_grown = grown >= max(large, idle // _SHARE)
        if has_grown or nbytes >= large or grown < source.new_slab_bytes // 2:
            source.new_slab_bytes, self._total_before = 0, total
        has_room = source.has_room(nbytes, idle)
        if nbytes >= large and not (has_room and idle >= nbytes):
            supply.trim_others()
            for give_back in tuple(neighbours.values()):
                give_back(source.device)
            if not has_room:  # The slab that it is about to get is no sign of waste.
                source.new_slab_bytes = -nbytes
        if (has_grown or not has_room) and idle >= max(large, nbytes // _SHARE):
            if (is_record and nbytes >= large) or self._take_allowance():
                with BesideCapture():
                    supply.trim()
                self._total_before = source.usage().total_bytes()

    def _take_allowance(self) -> bool:
        now = time.monotonic()
        earned = (now - self._counted_at) / _SECONDS_FOR_ANOTHER
        self._allowance, self._counted_at = min(_MOST_IN_A_ROW, self._allowance + earned), now
        if self._allowance < 1:
            return False
        self._allowance -= 1
        return True
