"""Not growing beside idle memory.

When a large request makes a source grow, what is idle there did not fit, so it goes back to the
card first. That waits for the whole device. So this file only says when it is worth it, and the
caller first makes sure that every stream we know is idle.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

from bridges._base.sizes import GIB
from bridges._pool.streams import streams_of
from bridges._pool.supply import Supply
from bridges._pool.turns import NUMBAS_SHARE

# Idle memory is not worth a trim if it is less than this share of the request, and small requests
# are not worth one until they have made the source grow by this share of what is idle.
_SHARE = 8
# A loop can need a trim at every turn, and would then spend its time in the driver. So trims are
# rationed, except for a request that is larger than any before it.
_MOST_IN_A_ROW, _SECONDS_FOR_ANOTHER = 3, 30.0

# Without us these two never wait for the device, not even for a stream that we do not know.
_NEVER_WAIT = "cupy", "cuda.core"

# For each library that leaves what it frees in a pool that is not our source: a function that tells
# how much is idle there on a device, and one that gives it back.
neighbours: dict[str, tuple[Callable[[int], int], Callable[[int], object]]] = {}


class Growth:
    """The device's lock guards this."""

    def __init__(self, supply: Supply) -> None:
        self._supply = supply
        self._largest = 0
        self._allowance, self._counted_at = float(_MOST_IN_A_ROW), time.monotonic()
        self._trims_seen = 0
        self._total_before: int | None = None

    def trims_before(self, nbytes: int, library: str) -> list[Callable[[], object]]:
        """Asked before a large request, and after small ones have met enough new slabs."""
        supply = self._supply
        source = supply.present()
        large = source.terms.large_bytes
        if supply.trims != self._trims_seen:  # The user has trimmed, so growing again is no loop.
            self._trims_seen = supply.trims
            self._allowance, self._total_before = _MOST_IN_A_ROW, None
        is_record, self._largest = nbytes > self._largest, max(nbytes, self._largest)
        usage = source.usage()
        idle, total = usage.idle_bytes(), usage.total_bytes() or 0
        # A slab that is new to us may be an old one of the library's, so the total must agree.
        grown = min(source.new_slab_bytes, total - (self._total_before or 0))
        has_grown = grown >= max(large, idle // _SHARE)
        if has_grown or nbytes >= large or grown < source.new_slab_bytes // 2:
            source.new_slab_bytes, self._total_before = 0, total
        least = self._worth_a_wait(library)
        if library in _NEVER_WAIT and large <= nbytes < least:
            return []  # Growing by that much is better than the risk.
        has_room = source.has_room(nbytes, idle)
        has_grown = has_grown and library not in _NEVER_WAIT
        trims: list[Callable[[], object]] = []
        if nbytes >= large and not (has_room and idle >= nbytes):
            if supply.idle_elsewhere() >= least:
                trims.append(supply.trim_others)
            for idle_there, give_back in tuple(neighbours.values()):
                if idle_there(source.device) >= least:
                    trims.append(functools.partial(give_back, source.device))
            if not has_room:  # The slab that it is about to get is no sign of waste.
                source.new_slab_bytes = -nbytes
        if (has_grown or not has_room) and idle >= max(least, nbytes // _SHARE):
            if (is_record and nbytes >= large) or self._take_allowance():
                trims.append(self._trim)
        return trims

    def should_trim_others(self, library: str) -> bool:
        """A block has been freed into a source that no longer supplies any. This needs no lock."""
        supply = self._supply
        streams, idle = streams_of[supply.source.device], supply.idle_elsewhere()
        if not supply.terms.stream_safe or idle < self._worth_a_wait(library):
            return False
        if library not in _NEVER_WAIT and idle > streams.gpu.total_bytes // NUMBAS_SHARE:
            return not streams.captures.pauses
        return streams.become_idle(True)

    def _worth_a_wait(self, library: str) -> int:
        """The least idle memory for which we risk waiting for a stream that we do not know."""
        if library not in _NEVER_WAIT:
            return self._supply.terms.large_bytes
        return min(GIB, streams_of[self._supply.source.device].gpu.total_bytes // 10)

    def _trim(self) -> None:
        self._supply.trim()
        self._trims_seen = self._supply.trims
        self._total_before = self._supply.present().usage().total_bytes()

    def _take_allowance(self) -> bool:
        now = time.monotonic()
        earned = (now - self._counted_at) / _SECONDS_FOR_ANOTHER
        self._allowance, self._counted_at = min(_MOST_IN_A_ROW, self._allowance + earned), now
        if self._allowance < 1:
            return False
        self._allowance -= 1
        return True
