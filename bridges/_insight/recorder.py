"""The observer behind `track()`. It runs for every allocation and free, so it is written flat.

Each pair of a line and a library is a source, and the state is a list of live bytes by source. Time
is cut into steps, and each step is kept as its highest state and its last.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from sys import _getframe
from time import perf_counter
from typing import NamedTuple

from bridges._core.block import Block, Chunk
from bridges._core.lane import Lane
from bridges._insight import sites
from bridges._insight.records import Sample, Trace
from bridges._reports.snapshot import Group
from bridges._sizes import total

_MOST_STATES = 2000
_GAUGE_SECONDS = 0.002


class _State(NamedTuple):
    at: float
    nbytes: list[int]
    reserved: int | None


class Recorder:
    def __init__(self, lanes: list[Lane]) -> None:
        self._sources: dict[tuple[str, str | None], int] = {}
        self._nbytes: list[int] = []
        self._counts: list[int] = []
        self._blocks: dict[Block, int] = {}
        self._live = self._peak = self._next_source = 0
        self._at_peak: tuple[list[int], list[int]] = [], []
        # Looking at each frame of the stack would cost more than all the rest. So for each library
        # we first try the depth at which its last allocation found the user, where an instruction
        # that has allocated from that depth before is taken as proof.
        self._known: dict[tuple[str, int], dict[int, tuple[int, str, object]]] = defaultdict(dict)
        self._guesses: dict[str, tuple[int, dict[int, tuple[int, str, object]]]] = {}
        self._states: list[_State] = []
        self._began = self._last_at = self._due = self._gauge_due = perf_counter()
        self._interval = 0.0
        self._high, self._high_state, self._rising = 0, _State(0, [], None), True
        self._reserved_by_lane: dict[Lane, int | None] = {}
        self._reserved: int | None = None
        self._gauge_above = 0
        for lane in lanes:
            self._gauge(lane)
            for block in lane.blocks():
                self._blocks[block] = source = self._source(block.library, None)
                self._nbytes[source] += block.nbytes
                self._counts[source] += 1
        self._live = self._high = sum(self._nbytes)

    def taken(self, block: Block) -> None:
        if not block._lane.pool._on_card:
            return
        try:
            depth, known = self._guesses[block.library]
            frame = _getframe(depth)
            source, block._line, _ = known[id(frame.f_code) + frame.f_lasti]
        except (KeyError, ValueError):
            source, block._line = self._find_source(block.library)
        now = perf_counter()
        if now >= self._due:
            self._end_step(now)
        self._last_at = now
        self._blocks[block] = source
        self._nbytes[source] += block.nbytes
        self._counts[source] += 1
        self._live = live = self._live + block.nbytes
        if live > self._high:
            self._high, self._rising = live, True
            if live > self._gauge_above or now >= self._gauge_due:
                self._gauge(block._lane)

    def freed(self, block: Block, chunk: Chunk) -> None:
        source = self._blocks.pop(block, None)
        if source is None:
            return
        now = perf_counter()
        if now >= self._due:
            self._end_step(now)
        elif self._rising:
            self._note_high()
        self._last_at = now
        self._nbytes[source] -= block.nbytes
        self._counts[source] -= 1
        self._live -= block.nbytes

    def trace(self) -> Trace:
        self._end_step(perf_counter())
        states = sorted([*self._states, self._state(perf_counter())], key=lambda state: state.at)
        live = self._groups(self._nbytes, self._counts)
        return Trace(
            peak_bytes=self._peak,
            peak_lines=self._groups(*self._at_peak),
            survivors=tuple(group for group in live if group.line is not None),
            timeline=tuple(map(self._sample, states)),
            native_growth=0,
            nrt=None,
        )

    def _find_source(self, library: str) -> tuple[int, str]:
        frame, depth = sites.users_frame(_getframe(1))
        if frame is None:
            return self._source(library, sites.NO_LINE), sites.NO_LINE
        known = self._known[library, depth]
        self._guesses[library] = depth, known
        # A code object holds its instructions, so this is one address; the entry keeps it so.
        instruction = id(frame.f_code) + frame.f_lasti
        if instruction not in known:
            line = sites.describe(frame)
            known[instruction] = self._source(library, line), line, frame.f_code
        return known[instruction][:2]

    def _source(self, library: str, line: str | None) -> int:
        key, zero = (library, line), [0]
        if key not in self._sources:  # no call from here on, so threads cannot get the same number
            self._nbytes += zero
            self._counts += zero
            self._sources[key] = self._next_source
            self._next_source += 1
        return self._sources[key]

    def _state(self, at: float) -> _State:
        return _State(at, self._nbytes.copy(), self._reserved)

    def _note_high(self) -> None:
        """Before the first free after a rise, so that a run of allocations makes one copy."""
        self._rising, self._high_state = False, self._state(self._last_at)
        if self._live > self._peak:
            self._peak, self._at_peak = self._live, (self._high_state.nbytes, self._counts.copy())

    def _end_step(self, now: float) -> None:
        if self._rising:
            self._note_high()
        if self._high_state.at and self._high_state.at != self._last_at:
            self._states.append(self._high_state)
        self._states.append(self._state(self._last_at))
        self._high, self._high_state = 0, _State(0, [], None)
        if len(self._states) > _MOST_STATES // 4 and not self._interval:
            self._interval = 0.001
        if len(self._states) > _MOST_STATES:
            self._interval = max(self._interval, 4 * (now - self._began) / _MOST_STATES)
            self._states = _thinned(self._states)
        self._due = now + self._interval

    def _gauge(self, lane: Lane) -> None:
        """Ask the pool what it has reserved: now and then, and whenever it must have grown."""
        with lane.working():
            self._reserved_by_lane[lane] = lane.usage().reserved
        self._reserved = total(self._reserved_by_lane.values())
        self._gauge_above = 1 << 63 if self._reserved is None else self._reserved
        self._gauge_due = self._last_at + _GAUGE_SECONDS

    def _groups(self, nbytes: list[int], counts: list[int]) -> tuple[Group, ...]:
        rows = zip(tuple(self._sources), nbytes, counts, strict=False)
        groups = [Group(*source, size, count) for source, size, count in rows if count]
        return tuple(sorted(groups, key=lambda group: -group.nbytes))

    def _sample(self, state: _State) -> Sample:
        by_library: Counter[str] = Counter()
        for (library, _), nbytes in zip(tuple(self._sources), state.nbytes, strict=False):
            by_library[library] += nbytes
        return Sample(state.at - self._began, dict(by_library), state.reserved)


def _thinned(states: list[_State]) -> list[_State]:
    kept = []
    for start in range(0, len(states), 4):
        group = states[start : start + 4]
        highest = max(group, key=lambda state: sum(state.nbytes))
        kept += [highest] if highest is group[-1] else [highest, group[-1]]
    return kept
