"""A lock that knows whether this thread holds it.

This is the one module with a second version, `_lock.pyx`, which the compiled build uses in its
place. Calling the methods of a `threading` lock would be a quarter of an allocation's cost.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any


class Lock:
    """It is never taken twice by one thread: callers ask `is_mine` first."""

    def __init__(self) -> None:
        # An RLock notes its holder in the same step that takes it, so no interrupt gets between.
        lock: Any = threading.RLock()
        self._lock = lock
        self.is_mine: Callable[[], bool] = lock._is_owned
        self.acquire: Callable[[], object] = lock.acquire
        self.release: Callable[[], None] = lock.release

    def try_acquire(self) -> bool:
        return bool(self._lock.acquire(False))
