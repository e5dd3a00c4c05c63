"""`track()`: which line allocated what, and when."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from typing import Any

from bridges._base.packages import simulated
from bridges._cuda import api
from bridges._inspect import plot, tables
from bridges._inspect.jax_arrays import NewJaxArrays
from bridges._inspect.ledger import OnChange
from bridges._inspect.recorder import Recorder
from bridges._inspect.records import Sample, Trace
from bridges._libraries.torch import history
from bridges._pool.block import Block, observers
from bridges._pool.device import DevicePool
from bridges._pool.figures import PeakWatch
from bridges._pool.installed import installed
from bridges._pool.library import registry
from bridges._pool.pool import snapshot_of
from bridges._reports import html, text
from bridges._reports.snapshot import Group, HeapStats, Snapshot
from bridges.errors import DriverError, StateError


class Tracker:
    """What `track()` gives. Its figures cover every device, and stand still once the block ends."""

    def __init__(
        self,
        *,
        with_tensors: bool = True,
        with_earlier: bool = True,
        on_change: OnChange | None = None,
    ) -> None:
        self._on_change = on_change
        self._with_tensors, self._with_earlier = with_tensors, with_earlier
        self._recorder: Recorder | None = None
        self._before: dict[DevicePool, tuple[Snapshot, PeakWatch]] = {}
        self._jax_arrays: NewJaxArrays | None = None
        self._final: Trace | None = None

    def __enter__(self) -> Tracker:
        if installed.pool is None and not simulated():
            raise StateError("there is nothing to track: call bridges.install() first")
        if self._recorder is not None:
            raise StateError("this tracker is running already; call bridges.track() for another")
        pools = _pools()
        self._before = {pool: (snapshot_of(pool, blocks=False), PeakWatch(pool)) for pool in pools}
        left_out = sum(map(self._native_left_out, pools))
        self._recorder = Recorder(pools, self._with_earlier, left_out, self._on_change)
        self._final = None
        if self._with_tensors:
            history.listen(self._recorder)
            self._recorder.begin_jax()
            self._jax_arrays = NewJaxArrays()
        observers.append(self._recorder)
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._final = self._trace()
        finally:
            self._stop()

    def _stop(self) -> None:
        if self._recorder in observers:
            observers.remove(self._recorder)
        if self._recorder is not None:
            history.stop_listening(self._recorder)
            self._recorder.end_jax()
        self._recorder, self._before, self._jax_arrays = None, {}, None

    @property
    def peak_bytes(self) -> int:
        """The most that was live at once, with what the pool had handed out earlier."""
        return self._trace().peak_bytes

    @property
    def peak_lines(self) -> tuple[Group, ...]:
        """What each line held then, largest first: `line`, `library`, `nbytes` and `blocks`."""
        return self._trace().peak_lines

    @property
    def survivors(self) -> tuple[Group, ...]:
        """What was allocated while tracking and not freed, by line, largest first."""
        return self._trace().survivors

    @property
    def timeline(self) -> tuple[Sample, ...]:
        """About 2,000 samples at most: `seconds`, `live_bytes` by library and `reserved_bytes`."""
        return self._trace().timeline

    def plot(self, ax: Any = None) -> Any:
        """Draw live bytes over time by library, against reserved. Returns the matplotlib axes."""
        return plot.on_screen(self._trace(), ax)

    def __repr__(self) -> str:
        return (
            text.render(tables.trace(self._trace()))
            if self._recorder or self._final
            else "<Tracker, not begun>"
        )

    def _repr_html_(self) -> str:
        return html.render(tables.trace(self._trace()))

    def _ignore(self, block: Block | None) -> None:
        if self._recorder and block:
            self._recorder.freed(block)

    def _ignore_tensors(self, but_those_at: set[int]) -> None:
        if recorder := self._recorder:
            others = [each for each in recorder.live_tensors() if each.ptr not in but_those_at]
            now = time.perf_counter()
            recorder.merge_tensors([(now, tensor, False) for tensor in others], now)

    def _trace(self) -> Trace:
        recorder = self._recorder
        if self._final is not None:
            return self._final
        if recorder is None:
            raise StateError("tracking has not begun: write `with bridges.track() as t:`")
        history.read()
        trace = recorder.trace()
        with contextlib.suppress(DriverError):  # After a kernel's fault, our record stands.
            for pool in _pools():
                trace = self._with_unseen(trace, pool)
        return self._with_jaxs_survivors(trace)

    def _with_jaxs_survivors(self, trace: Trace) -> Trace:
        groups = self._jax_arrays.survivors() if self._jax_arrays else []
        if not groups:
            return trace
        counted = sum(group.nbytes for group in groups) if registry["jax"].is_native else 0
        return dataclasses.replace(
            trace,
            survivors=tuple(sorted([*trace.survivors, *groups], key=lambda group: -group.nbytes)),
            native_growth=max(0, trace.native_growth - counted),
        )

    def _native_left_out(self, pool: DevicePool) -> int:
        """What was in the source before the pool was installed never counts."""
        native = self._before[pool][0].native_bytes or 0
        return min(native, pool.supply.used_at_first) if self._with_earlier else native

    def _with_unseen(self, trace: Trace, pool: DevicePool) -> Trace:
        """Add what no observer hears of: native allocations and those inside kernels."""
        change = snapshot_of(pool, blocks=False)
        peak = change.peak_bytes
        if pool in self._before:
            before, watch = self._before[pool]
            change = change - before
            peak = watch.nbytes - (
                self._native_left_out(pool) if self._with_earlier else before.live_bytes
            )
        return dataclasses.replace(
            trace,
            peak_bytes=max(trace.peak_bytes, peak),
            native_growth=trace.native_growth + (change.native_bytes or 0),
            nrt=HeapStats.total([trace.nrt, change.nrt]),
        )


def _pools() -> list[DevicePool]:
    return installed.pool.in_use() if installed.pool and not api.is_paused else []


def track() -> Tracker:
    """`with track() as t:` records the line of each allocation and tensor, in every thread."""
    return Tracker()
