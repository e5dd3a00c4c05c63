"""`release_after`: a thread that gives idle memory back to the card once the pool is at rest."""

from __future__ import annotations

import atexit
import contextlib
import threading
import time
from collections.abc import Callable

from bridges._cuda import api
from bridges._cuda.context import Gpu
from bridges._policy import growth
from bridges._policy.device_pool import DevicePool
from bridges._policy.options import Settings

_LOOKS_IN_A_WAIT, _LONGEST_NAP = 8, 1.0

# The thread holds this while it works, and so does a reset of a device.
lock = threading.RLock()


class _Watch:
    """What has been seen of the pool so far."""

    def __init__(self) -> None:
        self.activity: object = None
        self.quiet_since = 0.0
        self.left_after_release: object = None


class Releaser:
    """There is one for each pool. Its thread runs only while the pool has the option."""

    def __init__(self, settings: Settings, pools_in_use: Callable[[], list[DevicePool]]) -> None:
        self._settings, self._pools_in_use = settings, pools_in_use
        self._starting = threading.Lock()  # This guards `_thread`.
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._stopped = False

    def follow_options(self) -> None:
        """With the option set, call this only once CUDA has started: until then we may fork."""
        self._wake.set()
        with self._starting:
            if self._settings.options.release_after is not None and self._thread is None:
                name = "bridges release_after"
                self._thread = threading.Thread(target=self._run, name=name, daemon=True)
                atexit.register(self._stop)
                self._thread.start()

    def _stop(self) -> None:
        """The thread must not be inside CUDA while Python exits."""
        self._stopped = True
        self._wake.set()
        if (thread := self._thread) and api.device_count:
            thread.join()

    def _run(self) -> None:
        watch = _Watch()
        while True:
            self._wake.clear()
            with self._starting:
                seconds = self._settings.options.release_after
                if seconds is None or self._stopped:
                    self._thread = None
                    atexit.unregister(self._stop)
                    return
            # The program will meet a broken context by itself.
            with lock, contextlib.suppress(RuntimeError, MemoryError):
                self._look(self._pools_in_use(), watch, seconds)
            self._wake.wait(max(0.002, min(seconds / _LOOKS_IN_A_WAIT, _LONGEST_NAP)))

    def _look(self, pools: list[DevicePool], watch: _Watch, seconds: float) -> None:
        """All devices must be at rest, because PyTorch empties its cache on all of them at once."""
        activity, now = [*map(_activity, pools)], time.monotonic()
        if activity != watch.activity:
            watch.activity, watch.quiet_since = activity, now
            return
        if now - watch.quiet_since < seconds or [*map(_left, pools)] == watch.left_after_release:
            return
        if not all(pool.engine.fence(_is_idle, pool) for pool in pools):
            return
        for pool in pools:
            pool.engine.drain()
            if not pool.engine.fence(_release, pool):
                return
            pool.announce()
        watch.activity = [*map(_activity, pools)]
        watch.left_after_release = [*map(_left, pools)]


def _activity(pool: DevicePool) -> object:
    """This changes whenever we or the source's own users allocate."""
    return pool, pool.engine.blocks_made, pool.usage().activity


def _left(pool: DevicePool) -> object:
    """This changes whenever there may be something more to give back."""
    held = pool.engine.held
    graphs_left = sum(not life.over() for life in held.kept.by_graph.copy())
    return pool.engine.blocks_made, held.is_empty(), graphs_left, pool.usage()


def _is_idle(gpu: Gpu, pool: DevicePool) -> bool:
    """A trim waits for the GPU, and would meanwhile keep the program from allocating."""
    return not pool.engine.held.safe or gpu.is_idle()


def _release(_: Gpu, pool: DevicePool) -> bool:
    with pool.working():
        pool.supply.trim()
        for give_back in tuple(growth.neighbours.values()):
            give_back(pool.device)
    return True
