"""Which pool is installed."""

from __future__ import annotations

from bridges._policy.allocator import Allocators
from bridges._policy.state import PoolState


class Installed:
    """The session changes this, under its lock. It is an object so that hot paths read it fast."""

    def __init__(self) -> None:
        self.set(None)

    def set(self, pool: PoolState | None) -> None:
        self.pool = pool
        self.allocators: Allocators | None = None if pool is None else pool.allocators


installed = Installed()
