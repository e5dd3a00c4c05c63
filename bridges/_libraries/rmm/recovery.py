"""What RMM calls when it runs out natively. This is compiled, so that Ctrl-C is not lost in it."""

from __future__ import annotations

import weakref
from typing import Any

from bridges._base.interrupts import finish_first
from bridges._base.leak import leak
from bridges._libraries.rmm.resources import attached, thread
from bridges._pool.allocate import make_room
from bridges._pool.state import PoolState


class Recovery:
    """C++ does not own this, so it is kept for good."""

    def __init__(self, pool: PoolState, device: int, native: Any) -> None:
        self._pool, self._device, self._native_id = weakref.ref(pool), device, id(native)
        leak(self)

    def __call__(self, nbytes: int) -> bool:
        return finish_first(self._make_room, nbytes)

    def _make_room(self, nbytes: int) -> bool:
        """Make room, proved by an allocation of our own, and have RMM try again."""
        pool = self._pool()
        if pool is None or id(attached().native.get(self._device)) != self._native_id:
            return False  # Someone kept a resource that the pool no longer draws on.
        was_recovering = getattr(thread, "recovering", False)
        try:
            thread.recovering = True
            make_room(pool.on(self._device), nbytes, "rmm")
        finally:
            thread.recovering = was_recovering
        return True
