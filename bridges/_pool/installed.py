"""Which pool is installed."""

from __future__ import annotations

from bridges._pool.state import PoolState


class Installed:
    """The session changes this, under its lock. It is an object so that hot paths read it fast."""

    def __init__(self) -> None:
        self.pool: PoolState | None = None


installed = Installed()
