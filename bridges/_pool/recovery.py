"""What happens between a source saying no and the user seeing an error."""

from __future__ import annotations

import contextlib
import gc
import threading
import time
import weakref
from collections.abc import Callable, Iterator

from bridges._cuda.context import gpus
from bridges._pool import borrowed, figures
from bridges._pool.device import DevicePool, device_pools, pools_with_regions
from bridges._pool.library import registry
from bridges._pool.pinned import pinned
from bridges._pool.refusal import error_for
from bridges._pool.streams import streams_of

# A callback that keeps asking for another try while nothing gets freed is given up on.
_MOST_FRUITLESS_CALLS = 16
_MOST_ROUNDS = 8
_REST_AFTER_A_SEARCH = 50  # A search that was in vain is not repeated for this many times as long.
_thread = threading.local()
# For each pool: how many searches in a row were in vain, and until when it makes no other.
_searches: weakref.WeakKeyDictionary[DevicePool, tuple[int, float]] = weakref.WeakKeyDictionary()

graph_caches: dict[int, Callable[[], int]] = {}  # For each device that has a GraphPool.


def could_fit(pool: DevicePool, nbytes: int) -> bool:
    if pool.limit is not None and nbytes > pool.limit:
        return False
    return nbytes <= pool.card_bytes or figures.is_host_visible(pool)


def remedies(pool: DevicePool, nbytes: int, library: str) -> Iterator[None]:
    """Make room for a request that was refused, and yield whenever it is worth trying again.

    The cheapest remedy comes first. When none is left, this raises the out-of-memory error.
    """
    if nbytes > (pool.usage().limit or nbytes):
        raise error_for(pool, nbytes, library, hopeless=True)
    # Idle memory that the default stream was still using can serve any request after this wait.
    pool.streams.waits.for_all()
    drain_all(pool.device)
    yield
    _trim_all(pool)
    yield
    is_resting = time.monotonic() < _searches.get(pool, (0, 0.0))[1]
    if not is_resting:
        yield from _search(pool)
    if not getattr(_thread, "in_callback", False):  # Spilling may itself need memory.
        for callback in pool.state.callbacks[:]:
            yield from _ask(callback, pool, nbytes)
    if is_resting:
        # CuPy alone collects all garbage before it fails, so its users may rely on that.
        could_help = pool.live_bytes + figures.available_bytes(pool) >= nbytes
        yield from _search(pool, only_young=not (library == "cupy" and could_help))
    # Other threads may have taken the room that we made, and freed it again since.
    for _ in range(_MOST_ROUNDS):
        if pool.locked(pool.held.count) == pool.held.kept.count:
            break
        pool.trim()
        yield
    pool.trim()  # A failed attempt can leave the whole card reserved.
    raise error_for(pool, nbytes, library, hopeless=False)


def drain_all(device: int | None = None, *, wait: bool = True, with_pinned: bool = True) -> None:
    """Give back what every pool holds, on one device or on all."""
    if wait:
        borrowed.stop_watching()
    for _ in range(2):
        pools = [pool for pool in pools_with_regions.copy() if device in (None, pool.device)]
        pools = [pool for pool in pools if with_pinned or pool.state is not pinned]
        # A borrowed array that is dropped may free a block in a pool that has had its turn.
        if not any([pool.drain(wait) for pool in pools]):
            break


def empty_caches(device: int) -> int:
    """Empty the libraries' own caches, and return the bytes that the card got."""
    if streams_of[device].captures.are_keeping():
        return 0
    returned = 0
    with gpus[device].working():
        for library in tuple(registry.values()):
            with contextlib.suppress(RuntimeError):  # One that fails must not stop the others.
                returned += library.empty_cache(device)
    return returned + graph_caches.get(device, int)()


def _search(pool: DevicePool, only_young: bool = False) -> Iterator[None]:
    """Empty the libraries' caches, and then collect garbage. Both look through all objects."""
    began, before = time.monotonic(), figures.available_bytes(pool)
    in_vain, resting_until = _searches.pop(pool, (0, 0.0))
    empty_caches(pool.device)
    _trim_all(pool)
    if figures.available_bytes(pool) > before:
        yield
    gc.collect(1 if only_young else 2)
    empty_caches(pool.device)  # The garbage may have been tensors.
    _trim_all(pool)
    if figures.available_bytes(pool) <= before:
        now = time.monotonic()
        rest = _REST_AFTER_A_SEARCH * (now - began) if in_vain else 0
        _searches[pool] = in_vain + 1, max(now + rest, resting_until)
    yield


def _ask(callback: Callable[[int], object], pool: DevicePool, nbytes: int) -> Iterator[None]:
    fruitless = 0
    while fruitless < _MOST_FRUITLESS_CALLS:
        before = figures.available_bytes(pool)
        try:
            _thread.in_callback = True
            again = bool(callback(nbytes))
        finally:
            _thread.in_callback = False
        if not again and figures.available_bytes(pool) <= before:
            return
        drain_all(pool.device)
        yield
        _trim_all(pool)
        yield
        if figures.available_bytes(pool) <= before:  # What it dropped may be in a library's cache.
            empty_caches(pool.device)
            yield
        if not again:  # It made room without saying so, but not enough.
            return
        fruitless = 0 if figures.available_bytes(pool) > before else fruitless + 1


def _trim_all(pool: DevicePool) -> None:
    """Trim every pool of ours on the device."""
    drain_all(pool.device)
    for other in device_pools:
        if other.device == pool.device and other.on_card == pool.on_card:
            other.trim()
