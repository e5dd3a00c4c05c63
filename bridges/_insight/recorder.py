"""The observer behind `track()`. It runs for every allocation and free.

Each pair of a library and a line is a site, and the state is a list of live bytes by site. Time is
cut into steps, and each step is kept as its highest state and its last.
"""

from __future__ import annotations

from collections import Counter
from time import perf_counter
from typing import Any

from bridges._engine.blocks import Block
from bridges._guarded import Guarded
from bridges._insight.records import Sample, Trace
from bridges._insight.sites import SiteFinder
from bridges._policy.device_pool import DevicePool
from bridges._reports.snapshot import Group
from bridges._sizes import total

_MOST_STATES = 2000
_GAUGE_SECONDS = 0.002

Site = tuple[str, str | None]
State = tuple[float, list[int], int | None]  # A moment, the bytes by site, and what was reserved.


class Recorder(Guarded):
    """The lock guards every field but `_finder`."""

    def __init__(self, pools: list[DevicePool]) -> None:
        Guarded.__init__(self)
        self._finder = SiteFinder()
        self._places: dict[Site, int] = {}  # Where each site is in the next two lists.
        self._nbytes: list[int] = []
        self._counts: list[int] = []
        self._blocks: dict[Block, int] = {}
        self._live = self._peak = 0
        self._at_peak: tuple[list[int], list[int]] = [], []
        self._states: list[State] = []
        self._began = self._last_at = self._step_ends = self._gauge_due = perf_counter()
        self._step_seconds = 0.0
        self._high_state: State | None = None  # The highest of this step.
        self._rising = True
        self._reserved_by_pool: dict[DevicePool, int | None] = {}
        self._reserved: int | None = None
        self._gauge_above = 0
        for pool in pools:
            self._gauge(pool)
            for block in pool.engine.blocks():
                self._add(block, (block.library, None))
        self._high = self._live

    def taken(self, block: Block) -> None:
        if block._engine.pool.on_card:
            site = self._finder.find(block.library)
            block._line = site[1]
            self.submit((block, site))

    def freed(self, block: Block) -> None:
        self.submit(block)

    def trace(self) -> Trace:
        return self.locked(self._trace)

    def _apply(self, change: Any) -> None:
        """A change is a block that was freed, or a new block with its site."""
        is_new = type(change) is tuple
        if not is_new and change not in self._blocks:
            return
        now = perf_counter()
        if now >= self._step_ends:
            self._end_step(now)
        elif self._rising and not is_new:
            self._note_high()
        self._last_at = now
        if is_new:
            block = change[0]
            self._add(block, change[1])
            if self._live > self._high:
                self._high, self._rising = self._live, True
                if self._live > self._gauge_above or now >= self._gauge_due:
                    self._gauge(block._engine.pool)
        else:
            block = change
            place = self._blocks.pop(block)
            self._nbytes[place] -= block.nbytes
            self._counts[place] -= 1
            self._live -= block.nbytes

    def _add(self, block: Block, site: Site) -> None:
        place = self._places.get(site)
        if place is None:
            self._nbytes.append(0)
            self._counts.append(0)
            place = self._places[site] = len(self._places)
        self._blocks[block] = place
        self._nbytes[place] += block.nbytes
        self._counts[place] += 1
        self._live += block.nbytes

    def _repair(self) -> None:
        self._nbytes, self._counts = [0] * len(self._places), [0] * len(self._places)
        for block, place in self._blocks.items():
            self._nbytes[place] += block.nbytes
            self._counts[place] += 1
        self._live = sum(self._nbytes)

    def _trace(self) -> Trace:
        self._end_step(perf_counter())
        states = sorted([*self._states, self._state(perf_counter())], key=_moment)
        live = self._groups(self._nbytes, self._counts)
        return Trace(
            peak_bytes=self._peak,
            peak_lines=self._groups(*self._at_peak),
            survivors=tuple([group for group in live if group.line is not None]),
            timeline=tuple(map(self._sample, states)),
            native_growth=0,
            nrt=None,
        )

    def _state(self, at: float) -> State:
        return at, self._nbytes.copy(), self._reserved

    def _note_high(self) -> None:
        """This comes before the first free after a rise, so a run of allocations makes one copy."""
        self._rising, self._high_state = False, self._state(self._last_at)
        if self._live > self._peak:
            self._peak, self._at_peak = self._live, (self._nbytes.copy(), self._counts.copy())

    def _end_step(self, now: float) -> None:
        if self._rising:
            self._note_high()
        if self._high_state and self._high_state[0] != self._last_at:
            self._states.append(self._high_state)
        self._states.append(self._state(self._last_at))
        self._high, self._high_state = 0, None
        if len(self._states) > _MOST_STATES // 4 and not self._step_seconds:
            self._step_seconds = 0.001
        if len(self._states) > _MOST_STATES:
            self._step_seconds = max(self._step_seconds, 4 * (now - self._began) / _MOST_STATES)
            self._states = _thinned(self._states)
        self._step_ends = now + self._step_seconds

    def _gauge(self, pool: DevicePool) -> None:
        """Ask the pool what it has reserved: now and then, and whenever it must have grown."""
        self._reserved_by_pool[pool] = pool.usage().reserved
        self._reserved = total(self._reserved_by_pool.values())
        self._gauge_above = 1 << 62 if self._reserved is None else self._reserved
        self._gauge_due = self._last_at + _GAUGE_SECONDS

    def _groups(self, nbytes: list[int], counts: list[int]) -> tuple[Group, ...]:
        rows = zip(self._places, nbytes, counts, strict=False)
        groups = [Group(*site, size, count) for site, size, count in rows if count]
        return tuple(sorted(groups, key=lambda group: -group.nbytes))

    def _sample(self, state: State) -> Sample:
        at, by_site, reserved = state
        by_library: Counter[str] = Counter()
        for (library, _), nbytes in zip(self._places, by_site, strict=False):
            by_library[library] += nbytes
        return Sample(at - self._began, dict(by_library), reserved)


def _moment(state: State) -> float:
    return state[0]


def _height(state: State) -> int:
    return sum(state[1])


def _thinned(states: list[State]) -> list[State]:
    kept = []
    for start in range(0, len(states), 4):
        group = states[start : start + 4]
        highest = max(group, key=_height)
        kept += [highest] if highest is group[-1] else [highest, group[-1]]
    return kept
