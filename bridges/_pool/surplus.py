"""When idle memory goes back to the card of our own accord. There are two rules.

A source does not grow beside idle memory. And of what Numba and RMM free, at most a fifth of the
card stays idle, since JAX, cuBLAS and other processes cannot ask us for it.
"""

from __future__ import annotations

import time
from collections import deque

from bridges._base.sizes import GIB
from bridges._pool.held import Held
from bridges._pool.library import give_back_idle_in_libraries, idle_in_libraries
from bridges._pool.source import Region
from bridges._pool.supply import Supply
from bridges._pool.turns import NUMBAS_SHARE

# Without us, these two keep what they free, and never wait for the device.
_KEEPERS = frozenset(["cupy", "cuda.core"])
_NEARLY_FULL = 16  # A card is that when less than this share of it is free.
_LONGEST_LOOP = 16


class Surplus:
    """The device's lock guards `handed_out`, `freed` and the two ways to give back.

    The three questions take no lock, because they wait for streams. They need the device to be
    `working()`, and their figures need not be exact.
    """

    def __init__(self, held: Held, supply: Supply) -> None:
        self._held, self._supply, self._streams = held, supply, held.streams
        self.configure(1 << 62, held.streams.gpu.total_bytes)
        self.owed = 0  # What is held or idle, and would have gone back to the card without us.
        self._owed_when_asked = 0
        self.in_new_slabs = 0  # What has been handed out of those since we last asked.
        self._total = self._idle = 0  # These are as they were then.
        self._grown = 0  # By how much the sources have grown beside idle memory.
        # What was idle after the last give-back, in slabs that are partly used.
        self._left = self._left_elsewhere = 0
        self._total_left = 0  # All that the sources had then.
        self._slack, self._gave_at = 0.0, 0.0
        self._reasons: deque[int] = deque(maxlen=_LONGEST_LOOP)  # The size behind each give-back.

    def configure(self, large: int, card_bytes: int) -> None:
        """Under a `process_limit`, the card counts as being that size."""
        self.large, self._card_bytes = large, card_bytes
        self.for_keepers = min(GIB, card_bytes // 10)

    def handed_out(self, region: Region) -> None:
        """What is owed is lent to the block, and is owed again when that is freed."""
        if region.is_in_new_slab:
            self.in_new_slabs += region.size
        region.owed = 0 if region.is_in_new_slab else min(self.owed, region.size)
        region.is_in_new_slab = False
        self.owed -= region.owed

    def freed(self, region: Region, library: str) -> bool:
        """Returns whether it is time to ask `is_too_much`."""
        is_keeper = library in _KEEPERS
        self.owed += region.owed if is_keeper else region.size
        is_much = region.size >= self.large or self.owed >= self._owed_when_asked + self.large
        return is_much and not is_keeper

    def would_grow_beside_idle(self, nbytes: int, library: str, on_legacy: bool) -> bool:
        """This is asked before a large request, and when smaller ones have met many new slabs."""
        source, least = self._supply.present(), max(self.large, self._slack_now())
        # The idle memory of those that keep it may lie in pieces, which a trim would not free.
        is_small = (
            library in _KEEPERS and max(nbytes, source.largest_idle_slab()) < self.for_keepers
        )
        if not self.in_new_slabs:  # Reading the source's figures is slow, so a loop does not.
            if is_small or (self._grown < least and source.surely_has_room(nbytes, on_legacy)):
                return False
        usage = self._supply.usage()
        total, idle = (
            usage.total_bytes() or 0,
            usage.idle_bytes() + idle_in_libraries(source.device),
        )
        grown = self._grown + max(0, min(self.in_new_slabs, total - self._total, self._idle))
        self._grown, self._total, self._idle, self.in_new_slabs = min(grown, idle), total, idle, 0
        if is_small or idle < max(least, self._worth_a_wait(library)):
            return False
        saving = grown + nbytes if source.can_shrink else idle  # Later it would be too late.
        if grown < least and (saving < least or source.has_room(nbytes, on_legacy)):
            return False
        self._grown = 0
        return self._may_give_back(nbytes, 2 * self.owed > idle - self._left)

    def is_too_much(self, is_turn: bool) -> bool:
        """This is asked after a free. In its turn, the library itself would wait in that free."""
        source, held = self._supply.source, self._held
        if not (source.caches and source.can_shrink and held.is_safe):
            return False
        fifth, self._owed_when_asked = self._card_bytes // NUMBAS_SHARE, self.owed
        is_full = self._supply.free_bytes() < self._card_bytes // _NEARLY_FULL
        most = max(self.for_keepers, self._slack_now()) if source.grows_unseen else fifth
        if self.owed < min(most, fifth) and not is_full:
            return False
        usage = self._supply.usage()
        idle = usage.idle_bytes() + held.nbytes() - held.kept.nbytes
        owed = self.owed = self._owed_when_asked = min(self.owed, idle)
        if owed < self.large or self._streams.captures.pauses:
            return False
        is_mostly_owed = 2 * owed > idle
        if owed > fifth or (is_full and is_mostly_owed):
            return self._wait_in_a_free(is_turn, is_patient=owed > fifth)
        # PyTorch would grow beside our idle slabs, unless its next tensor happened to fit in one.
        is_in_the_way = source.grows_unseen and is_mostly_owed and owed >= self.for_keepers
        if (is_full or is_in_the_way) and owed >= self._slack_now():
            return self._may_give_back(owed, is_mostly_owed)
        return False

    def is_any_stranded(self, library: str, is_turn: bool) -> bool:
        """Whether to trim the sources that no longer supply blocks. This is asked after a free."""
        idle = self._supply.idle_elsewhere()
        self._left_elsewhere = min(self._left_elsewhere, idle)
        is_much = idle - self._left_elsewhere >= self._worth_a_wait(library)
        if not (is_much and self._held.is_safe) or self._streams.captures.pauses:
            return False
        return self._wait_in_a_free(is_turn, is_patient=False)

    def give_back_stranded(self) -> None:
        self._supply.trim_others()
        self._left_elsewhere = self._supply.idle_elsewhere()

    def give_back(self) -> None:
        self._held.poll(None)
        self._held.give_ready(False)
        self._supply.trim(spares_others_cache=True)
        give_back_idle_in_libraries(self._supply.source.device)
        usage = self._supply.usage()
        # A source that is unavailable may not have trimmed.
        is_unavailable = bool(self._supply.source.why_unavailable())
        self.owed = min(self.owed, usage.idle_bytes() - usage.also_idle) if is_unavailable else 0
        self._owed_when_asked = self._grown = self.in_new_slabs = 0
        self._total = self._total_left = usage.total_bytes() or 0
        self._idle = self._left = usage.idle_bytes()

    def begin_again(self) -> None:
        """The user has trimmed, so growing again is no sign of a loop."""
        self._slack, self._total, self._idle, self._left = 0.0, 0, 0, 0
        self._reasons.clear()
        self.owed = self._owed_when_asked = self._grown = self.in_new_slabs = 0

    def _wait_in_a_free(self, is_turn: bool, is_patient: bool) -> bool:
        if is_turn:
            self._streams.waits.for_all()
        return is_turn or self._streams.become_idle(True, is_patient)

    def _worth_a_wait(self, library: str) -> int:
        """The least saving for which we risk waiting for a stream that we do not know."""
        return self.for_keepers if library in _KEEPERS else self.large

    def _may_give_back(self, reason: int, is_mostly_owed: bool) -> bool:
        """A loop could give back at every turn, and would then spend its time in the driver.

        So a give-back raises the saving that the next must bring, if the source has grown only to
        repeat an earlier one, or if it frees more than the libraries alone would have.
        """
        if not self._streams.become_idle(True):
            return False
        has_grown = (self._supply.usage().total_bytes() or 0) > self._total_left
        if (has_grown and reason in self._reasons) or not is_mostly_owed:
            self._slack = max(self.large, 2 * self._slack_now())
            self._gave_at = time.monotonic()
        self._reasons.append(reason)
        return True

    def _slack_now(self) -> float:
        """It halves with every second."""
        return float(self._slack * 0.5 ** (time.monotonic() - self._gave_at))
