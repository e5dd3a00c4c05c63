"""Live bytes over time, from a series of allocations and frees.

Each pair of a library and a line is a site, and the state is a list of live bytes by site. Time is
cut into steps, and each step is kept as its highest state and its last.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

from bridges._inspect.records import Sample, Trace
from bridges._reports.snapshot import Group

_MOST_STATES = 2000

OnChange = Callable[[float, int], None]  # It is given a moment, and the live bytes from then on.
Site = tuple[str, str | None]
State = tuple[float, list[int], int | None]  # A moment, the bytes by site, and what was reserved.


class Ledger:
    """A `thing` is whatever stands for one allocation, and has its `nbytes`."""

    def __init__(self, now: float, on_change: OnChange | None = None) -> None:
        self._on_change = on_change
        self.reserved: int | None = None
        self.things: dict[Any, int] = {}  # The live ones, each with the place of its site.
        self._places: dict[Site, int] = {}  # Where each site is in the next two lists.
        self._nbytes: list[int] = []
        self._counts: list[int] = []
        self._live = self._peak = self._high = self._recent_high = 0
        self._at_peak: tuple[list[int], list[int]] = [], []
        self._states: list[State] = []
        self._began = self._last_at = self._step_ends = now
        self._step_seconds = 0.0
        self._high_state: State | None = None  # The highest of this step.
        self._rising = True

    def add_earlier(self, thing: Any, library: str) -> None:
        self._count(thing, thing.nbytes, (library, None))

    def add(self, thing: Any, site: Site, at: float) -> None:
        if at >= self._step_ends:
            self._end_step(at)
        self._last_at = max(at, self._last_at)
        self._count(thing, thing.nbytes, site)
        if self._on_change is not None:
            self._on_change(self._last_at, self._live)

    def remove(self, thing: Any, at: float) -> None:
        if thing not in self.things:
            return
        if at >= self._step_ends:
            self._end_step(at)
        elif self._rising:
            self._note_high()
        self._last_at = max(at, self._last_at)
        place, nbytes = self.things.pop(thing), thing.nbytes
        self._nbytes[place] -= nbytes
        self._counts[place] -= 1
        self._live -= nbytes
        if self._on_change is not None:
            self._on_change(self._last_at, self._live)

    def recount(self) -> None:
        self._nbytes, self._counts = [0] * len(self._places), [0] * len(self._places)
        for thing, place in self.things.items():
            self._nbytes[place] += thing.nbytes
            self._counts[place] += 1
        self._live = sum(self._nbytes)

    def take_recent_high(self) -> int:
        """The most that was live since this was last asked."""
        high, self._recent_high = self._recent_high, self._live
        return high

    def trace(self, now: float) -> Trace:
        self._end_step(now)
        states = sorted([*self._states, self._state(now)], key=_moment)
        live = self._groups(self._nbytes, self._counts)
        return Trace(
            peak_bytes=self._peak,
            peak_lines=self._groups(*self._at_peak),
            survivors=tuple([group for group in live if group.line is not None]),
            timeline=tuple(map(self._sample, states)),
            native_growth=0,
            nrt=None,
        )

    def _count(self, thing: Any, nbytes: int, site: Site) -> None:
        place = self._places.get(site)
        if place is None:
            self._nbytes.append(0)
            self._counts.append(0)
            place = self._places[site] = len(self._places)
        self.things[thing] = place
        self._nbytes[place] += nbytes
        self._counts[place] += 1
        self._live += nbytes
        if self._live > self._high:
            self._high, self._rising = self._live, True
        if self._live > self._recent_high:
            self._recent_high = self._live

    def _state(self, at: float) -> State:
        return at, self._nbytes.copy(), self.reserved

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
