"""Numba's `defer_cleanup()`, and what it shares with the end of a capture."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from bridges._pool.captures import Keeper
from bridges._pool.device import device_pools, pools_with_regions
from bridges._pool.streams import streams_of


def let_others_finish() -> None:
    """Wait until any allocation, free or trim that another thread has under way is done."""
    for pool in device_pools:
        pool.locked(bool)


@contextlib.contextmanager
def deferring(device: int) -> Iterator[None]:
    """Keep the arrays that Numba frees on `device`, and make no wait of our own accord."""
    pause, pauses = Keeper(), streams_of[device].captures.pauses
    try:
        pauses.append(pause)
        yield
    finally:
        let_others_finish()
        pause.has_ended = True
        with contextlib.suppress(ValueError):
            pauses.remove(pause)
        for pool in pools_with_regions.copy():
            if pool.device == device:
                pool.call_held(pool.held.poll_graphs, sys.maxsize)
                pool.call_held(pool.held.poll, None)  # As in Numba, only a later free may wait.
