"""What `install()` can be told about a pool, and what a pool draws on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from bridges._base.sizes import GIB, Size, in_bytes
from bridges._pool.source import Source


@dataclass(frozen=True)
class Options:
    limit: Size | None = None
    process_limit: Size | None = None
    stream_safe: bool = True
    hold_limit: Size | None = None
    release_after: float | None = None
    fast_launch: bool = True
    wrap: Callable[[Any], Source] | None = None  # Makes a `Supply.wrapper` for a device's pool.
    is_resting: bool = False  # The pool is no longer installed.

    def hold_bytes(self, card_bytes: int, limit_bytes: int | None = None) -> int:
        if self.hold_limit is not None:
            return in_bytes(self.hold_limit, card_bytes)
        return min(GIB, card_bytes // 32, (limit_bytes or card_bytes) // 32)


def _no(*_: object) -> bool:
    return False


def _yes(*_: object) -> bool:
    return True


class SourceKind(NamedTuple):
    """What a pool draws on, before any device is in use."""

    name: str
    open: Callable[[int], Source]  # Makes the source of one device, whose context is current.
    # Whether it shares the memory of `thing`, an allocator or a resource that the user has set.
    draws_on: Callable[[object], bool] = _no
    is_users: Callable[[], bool] = _no  # Whether it is memory that the user has set up.
    on_card: bool = True
    serves: Callable[[int], bool] = _yes  # Whether it has memory for a device.
