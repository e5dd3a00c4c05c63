"""Following JAX's bytes in use for `track()`.

JAX tells nobody of an allocation, so its figures are read: before each change of the pool's, and
every few milliseconds. A high mark gives the spikes that came between two readings.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from bridges._cuda.context import gpus
from bridges._cuda.memory import StreamOrderedPool
from bridges._pool.ticker import Ticker

_SECONDS_BETWEEN_READINGS = 0.005


class Meter:
    """One device. If we `may_reset` the high mark of the driver's pool, JAX allocates there.

    If JAX `is_native`, its bytes also count in the figures of the pool's source.
    """

    def __init__(
        self,
        device: int,
        figures_of: Callable[[int], dict[str, int]],
        may_reset: bool,
        is_native: bool,
    ) -> None:
        self._figures_of = figures_of
        self._device, self._may_reset, self.is_native = device, may_reset, is_native
        self._drivers: StreamOrderedPool | None = None
        self._in_drivers = -1
        self.began_at = time.perf_counter()
        self.used, self._peak, self._count = self._figures()

    def read(self) -> tuple[int, int]:
        """The most that was in use since the last reading, and what is in use now."""
        before, peak_before, count_before = self.used, self._peak, self._count
        if not self._may_reset:  # JAX's own mark cannot be reset, so it shows only a new record.
            self.used, self._peak, self._count = self._figures()
            return max(before, self.used, self._peak * (self._peak > peak_before)), self.used
        high, now = self._read_the_drivers_pool()
        # JAX's figures are slow to read, but leave other code out.
        if high > now or now != self._in_drivers:
            self._in_drivers, (self.used, self._peak, self._count) = now, self._figures()
        if self._count == count_before:  # The driver's mark also rises while its pool is trimmed.
            return max(before, self.used), self.used
        return min(self.used + max(0, high - now), self._peak), self.used

    def _read_the_drivers_pool(self) -> tuple[int, int]:
        # Otherwise these calls would break another thread's strict capture.
        with gpus[self._device].working():
            pool = self._drivers = self._drivers or StreamOrderedPool(self._device, default=True)
            high, now = pool.read("USED_MEM_HIGH"), pool.read("USED_MEM_CURRENT")
            if high > now:
                pool.restart_peak()
        return high, now

    def _figures(self) -> list[int]:
        figures = self._figures_of(self._device)
        return [figures.get(key, 0) for key in ("bytes_in_use", "peak_bytes_in_use", "num_allocs")]


class Reader:
    """One tracker's view. `on_tick` is called at intervals, until `close`."""

    def __init__(self, on_tick: Callable[[], object]) -> None:
        self.on_tick = on_tick
        self.high = 0
        self.at_first = _read()
        _readers.append(self)
        _tick_if_needed()

    def take(self) -> tuple[int, int]:
        """The most that was in use since this was last called, and what is in use now."""
        now = _read()
        high, self.high = self.high, 0
        return max(high, now), now

    def close(self) -> None:
        _readers.remove(self)
        _tick_if_needed()


meters: list[Meter] = []  # There are none until JAX has started under a pool.
_readers: list[Reader] = []
_tickers: list[Ticker] = []


def use(new: list[Meter]) -> None:
    meters[:] = new
    _tick_if_needed()


def native_bytes() -> int:
    """What JAX had in the pool's own source at the last reading."""
    return sum([meter.used for meter in tuple(meters) if meter.is_native])


def _read() -> int:
    readings = [meter.read() for meter in tuple(meters)]
    for reader in tuple(_readers):
        reader.high = max(reader.high, sum([high for high, _ in readings]))
    return sum([now for _, now in readings])


def _tick_if_needed() -> None:
    if not (meters and _readers):
        while _tickers:
            _tickers.pop().stop()
    elif not _tickers:
        _tickers.append(Ticker("tracking JAX", _SECONDS_BETWEEN_READINGS, _tick))


def _tick() -> None:
    for reader in tuple(_readers):
        reader.on_tick()


os.register_at_fork(after_in_child=lambda: use([]))
