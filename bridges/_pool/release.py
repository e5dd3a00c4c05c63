"""`release_after`: a thread that gives idle memory back to the card once the pool is at rest."""

from __future__ import annotations

import atexit
import contextlib
import threading
import time

from bridges._cuda import api
from bridges._pool.device import DevicePool
from bridges._pool.installed import installed
from bridges._pool.library import give_back_idle_in_libraries
from bridges._pool.ticker import in_background

_LOOKS_IN_A_WAIT, _LONGEST_NAP = 8, 1.0

_starting = threading.Lock()  # This guards `_thread`.
_thread: threading.Thread | None = None
_wake, _exiting = threading.Event(), threading.Event()


class _Watch:
    """What has been seen of the pool so far."""

    def __init__(self) -> None:
        self.activity: object = None
        self.quiet_since = 0.0
        self.before_release: object = None


def follow_options(_: object = None) -> None:
    """Run the thread while the installed pool has the option, but not before CUDA has started."""
    global _thread
    if _thread is not None:
        _wake.set()
    if _seconds() is None or not api.is_started():
        return
    with _starting:
        if _thread is None:
            _thread = threading.Thread(target=_run, name="bridges release_after", daemon=True)
            atexit.register(_stop)
            _thread.start()


def _seconds() -> float | None:
    pool = installed.pool
    return None if pool is None or _exiting.is_set() else pool.options.release_after


def _stop() -> None:
    """The thread must not be inside CUDA while Python exits."""
    _exiting.set()
    _wake.set()
    if (thread := _thread) and api.device_count:
        thread.join()


def _run() -> None:
    global _thread
    watch = _Watch()
    while True:
        _wake.clear()
        with _starting:
            seconds = _seconds()
            if seconds is None:
                _thread = None
                atexit.unregister(_stop)
                return
        # The program will meet a broken context by itself.
        with in_background, contextlib.suppress(RuntimeError, MemoryError):
            _look(installed.pool.in_use() if installed.pool else [], watch, seconds)
        _wake.wait(max(0.002, min(seconds / _LOOKS_IN_A_WAIT, _LONGEST_NAP)))


def _look(pools: list[DevicePool], watch: _Watch, seconds: float) -> None:
    """All devices must be at rest, because PyTorch empties its cache on all of them at once."""
    activity, now = [*map(_activity, pools)], time.monotonic()
    if activity != watch.activity:
        watch.activity, watch.quiet_since, watch.before_release = activity, now, None
        return
    if now - watch.quiet_since < seconds:
        return
    # A block may be freed during a release, so we go on until one has changed nothing.
    left = [*map(_left, pools)]
    if left == watch.before_release or not all([_is_idle(pool) for pool in pools]):
        return
    for pool in pools:
        pool.trim()
        pool.call_held(give_back_idle_in_libraries, pool.device)
    # The program may have woken meanwhile, so the next release waits for another rest.
    watch.activity, watch.quiet_since = [*map(_activity, pools)], time.monotonic()
    watch.before_release = left


def _activity(pool: DevicePool) -> object:
    """This changes whenever we or the source's own users allocate."""
    return pool, pool.blocks_made, pool.usage().activity


def _left(pool: DevicePool) -> object:
    """This changes whenever there may be something more to give back."""
    graphs = len(pool.locked(pool.held.graphs))
    usage = pool.usage()._replace(most_used=None, activity=None)  # A trim itself may move these.
    return pool.blocks_made, pool.locked(pool.held.count), graphs, usage


def _is_idle(pool: DevicePool) -> bool:
    """A trim waits for the device, and no thread can launch a kernel meanwhile."""
    return not pool.streams.captures.in_progress and pool.streams.become_idle(True)
