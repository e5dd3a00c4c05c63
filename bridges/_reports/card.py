"""The parts into which a card's used memory falls, and how they are shown."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from bridges._base.sizes import MIB, pretty
from bridges._reports.table import MOST_ROWS, Table

# Each part is of one of these kinds. They are also the pieces of the bar, in this order.
LIVE, HELD, IDLE = "live", "held", "idle"
ARRAYS, CACHE = "outside the pool", "caches"
PROCESS, NEIGHBOUR, UNKNOWN = "rest of process", "other processes", "other"
_DROP = "drop the arrays that bridges.holders() names"
REMEDIES = {
    LIVE: _DROP,
    HELD: "call bridges.trim()",
    IDLE: "call bridges.trim()",
    ARRAYS: _DROP,
    CACHE: "call bridges.trim()",
    PROCESS: "",
    NEIGHBOUR: "end that process, or use another GPU",
    UNKNOWN: "look for other processes in nvidia-smi",
}


@dataclass(frozen=True)
class Part:
    """Some of the card's used bytes."""

    name: str
    nbytes: int
    _kind: str


def bar(parts: Sequence[Part], free_bytes: int) -> list[tuple[str, int]]:
    nbytes: Counter[str] = Counter()
    for part in parts:
        nbytes[part._kind] += part.nbytes
    shown = [kind for kind in REMEDIES if nbytes[kind] or kind in (LIVE, HELD, IDLE)]
    return [*((kind, nbytes[kind]) for kind in shown), ("free", free_bytes)]


def largest_first(parts: Sequence[Part]) -> list[Part]:
    return sorted((part for part in parts if part.nbytes), key=lambda part: -part.nbytes)


def table(title: str, parts: Sequence[Part], free_bytes: int, notes: Sequence[str] = ()) -> Table:
    """The smallest parts share a row, so that the rows still add up."""
    ordered = largest_first(parts)
    rows = [(part.name, pretty(part.nbytes), REMEDIES[part._kind]) for part in ordered]
    if len(rows) > MOST_ROWS + 1:
        rest = sum(part.nbytes for part in ordered[MOST_ROWS:])
        rows[MOST_ROWS:] = [(f"{len(rows) - MOST_ROWS:,} smaller parts", pretty(rest), "")]
    return Table(title, ("on the card", "size", "to free it"), rows, notes, bar(parts, free_bytes))


def remedy(parts: Sequence[Part], useless: Sequence[str] = ()) -> str:
    """What would free the most, leaving out the kinds for which the remedy is `useless`."""
    together: dict[str, list[Part]] = {}  # One remedy frees all the parts in a list.
    for part in largest_first(parts):
        if part._kind not in useless:
            is_shared = REMEDIES[part._kind] and part._kind != NEIGHBOUR
            together.setdefault(REMEDIES[part._kind] if is_shared else part.name, []).append(part)
    most = max(together.values(), key=_total, default=[])
    if _total(most) < MIB:
        return "Ask for less at a time."
    names = ", ".join(part.name for part in most[:3]) + " and others" * (len(most) > 3)
    advice = REMEDIES[most[0]._kind] or "ask for less at a time"
    return f"The most is in {names} ({pretty(_total(most))}): {advice}."


def _total(parts: Sequence[Part]) -> int:
    return sum(part.nbytes for part in parts)
