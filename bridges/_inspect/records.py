"""What tracking and the search for holders find."""

from __future__ import annotations

from dataclasses import dataclass

from bridges._reports.snapshot import Group, HeapStats


@dataclass(frozen=True)
class Sample:
    seconds: float  # This counts from the start of tracking.
    live_bytes: dict[str, int]  # The key is the library.
    reserved_bytes: int | None


@dataclass(frozen=True)
class Trace:
    """A tracked stretch of time. A group with no line was allocated before it."""

    peak_bytes: int
    peak_lines: tuple[Group, ...]
    survivors: tuple[Group, ...]
    timeline: tuple[Sample, ...]
    native_growth: int  # How much more the libraries have taken natively than at the start.
    nrt: HeapStats | None


@dataclass(frozen=True)
class Holder:
    """One piece of GPU memory, and the names that keep it alive."""

    name: str
    nbytes: int
    library: str
    other_names: tuple[str, ...] = ()
