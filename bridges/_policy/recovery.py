"""What happens between a source saying no and the user seeing an error."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator

from bridges._cuda import captures
from bridges._cuda.context import BesideCapture, gpus
from bridges._engine.engine import engines
from bridges._policy.device_pool import DevicePool, device_pools
from bridges._policy.refusal import error_for

# A callback that keeps asking for another try while nothing gets freed is given up on.
_MOST_FRUITLESS_CALLS = 16
_MOST_ROUNDS = 8
_thread = threading.local()

# Each of these is called with a device, whose context is current. It gives that card what is idle
# in a cache that is not a pool's, and returns the bytes if it knows them.
library_caches: dict[str, Callable[[int], int]] = {}
graph_caches: dict[int, Callable[[], int]] = {}  # For each device that has a GraphPool.


def could_fit(pool: DevicePool, nbytes: int) -> bool:
    if pool.limit is not None and nbytes > pool.limit:
        return False
    return nbytes <= pool.card_bytes or pool.is_host_visible()


def remedies(pool: DevicePool, nbytes: int, library: str) -> Iterator[None]:
    """Make room for a request that was refused, and yield whenever it is worth trying again.

    The cheapest remedy comes first. When none is left, this raises the out-of-memory error.
    """
    if nbytes > (pool.usage().limit or nbytes):
        raise error_for(pool, nbytes, library, hopeless=True)
    drain_all(pool.device)
    yield
    gc.collect()
    drain_all(pool.device)
    yield
    _free_the_card(pool)
    yield
    if not getattr(_thread, "in_callback", False):  # Spilling may itself need memory.
        for callback in pool.settings.callbacks[:]:
            yield from _ask(callback, pool, nbytes)
    # Other threads may have taken the room that we made, and freed it again since.
    for _ in range(_MOST_ROUNDS):
        if pool.engine.held.is_empty() or captures.paused():
            break
        pool.trim()
        yield
    pool.trim()  # A failed attempt can leave the whole card reserved.
    raise error_for(pool, nbytes, library, hopeless=False)


def drain_all(device: int | None = None, *, wait: bool = True, pinned: bool = True) -> None:
    """Give back what every engine holds, on one device or on all."""
    for _ in range(2):
        here = [engine for engine in engines.copy() if device in (None, engine.device)]
        here = [engine for engine in here if pinned or getattr(engine.pool, "on_card", True)]
        # A borrowed array that is dropped may free a block in an engine that has had its turn.
        if not any([engine.drain(wait) for engine in here]):
            break


def empty_caches(device: int) -> int:
    """Empty the libraries' own caches, and return the bytes that the card got."""
    if captures.paused():
        return 0
    with gpus[device].current(), BesideCapture():
        returned = sum([empty(device) for empty in tuple(library_caches.values())])
    return returned + graph_caches.get(device, int)()


def _ask(callback: Callable[[int], object], pool: DevicePool, nbytes: int) -> Iterator[None]:
    fruitless = 0
    while fruitless < _MOST_FRUITLESS_CALLS:
        before = pool.available_bytes()
        try:
            _thread.in_callback = True
            again = bool(callback(nbytes))
        finally:
            _thread.in_callback = False
        if not again and pool.available_bytes() <= before:
            return
        drain_all(pool.device)
        yield
        _free_the_card(pool)
        yield
        if not again:  # It made room without saying so, but not enough.
            return
        fruitless = 0 if pool.available_bytes() > before else fruitless + 1


def _free_the_card(pool: DevicePool) -> None:
    """Empty the libraries' own caches, and trim every pool of ours on the device."""
    empty_caches(pool.device)
    drain_all(pool.device)
    for other in device_pools:
        if other.device == pool.device and other.on_card == pool.on_card:
            other.trim()
