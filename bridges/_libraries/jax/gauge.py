"""Following JAX's bytes in use for `track()`.

JAX tells nobody of an allocation, so its figures are read: before each change of the pool's, and
every few milliseconds. A high mark gives the spikes that came between two readings.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from bridges._cuda.memory import StreamOrderedPool
from bridges._pool.ticker import Ticker

_SECONDS_BETWEEN_READINGS = 0.005


class Meter:
    """One device. With `drivers`, JAX allocates there, and we may reset that pool's high mark."""

    def __init__(self, device: Any, drivers: StreamOrderedPool | None) -> None:
        self._device, self._drivers = device, drivers
        self._in_drivers = -1
        self._used, self._peak = self._figures()

    def read(self) -> tuple[int, int]:
        """The most that was in use since the last reading, and what is in use now."""
        before, peak_before, drivers = self._used, self._peak, self._drivers
        if drivers is None:  # JAX's own mark cannot be reset, so it shows only a new record.
            self._used, self._peak = self._figures()
            return max(before, self._used, self._peak * (self._peak > peak_before)), self._used
        high, now = drivers.read("USED_MEM_HIGH"), drivers.read("USED_MEM_CURRENT")
        if high > now:
            drivers.restart_peak()
        if now != self._in_drivers:  # JAX's figures are slow to read, but leave other code out.
            self._in_drivers, self._used = now, self._figures()[0]
        return self._used + max(0, high - now), self._used

    def _figures(self) -> tuple[int, int]:
        figures = self._device.memory_stats() or {}
        return figures.get("bytes_in_use", 0), figures.get("peak_bytes_in_use", 0)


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


meters: list[Meter] = []  # There are none while JAX is not to be counted apart.
_readers: list[Reader] = []
_tickers: list[Ticker] = []


def use(new: list[Meter]) -> None:
    meters[:] = new
    _tick_if_needed()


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
