"""The faults that have been found and not yet reported. A free finds some, and may not raise."""

from __future__ import annotations

from bridges._reports.text import printable
from bridges.errors import CheckError

_MOST_SHOWN = 10

_waiting: list[str] = []


def add(description: str) -> None:
    _waiting.append(printable(description))


def raise_any() -> None:
    """Each fault is reported once."""
    found = _waiting[:]
    del _waiting[: len(found)]
    if len(found) > _MOST_SHOWN:
        found[_MOST_SHOWN:] = [f"And {len(found) - _MOST_SHOWN:,} more."]
    if found:
        raise CheckError("\n".join(found))
