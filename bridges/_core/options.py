"""What `install()` can be told about a pool."""

from __future__ import annotations

from dataclasses import dataclass

from bridges._sizes import GIB, Size, in_bytes


@dataclass(frozen=True)
class Options:
    limit: Size | None = None
    stream_safe: bool = True
    hold_limit: Size | None = None

    def hold_bytes(self, card_bytes: int, limit_bytes: int | None = None) -> int:
        if self.hold_limit is not None:
            return in_bytes(self.hold_limit, card_bytes)
        return min(GIB, card_bytes // 32, (limit_bytes or card_bytes) // 32)
