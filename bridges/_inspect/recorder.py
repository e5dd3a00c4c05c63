"""The observer behind `track()`. It runs for every allocation and free.

We hear of PyTorch's tensors only afterwards, in batches. So once PyTorch has started, the changes
of our own blocks wait for the next batch too, and the two go into the ledger in order of time. All
that JAX has in use goes there as if it were one tensor, whose size changes.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import heapq
import operator
from time import perf_counter
from typing import Any

from bridges._base.guarded import Guarded
from bridges._base.sites import SiteFinder
from bridges._base.sizes import total
from bridges._inspect.ledger import Ledger, OnChange
from bridges._inspect.records import Trace
from bridges._libraries.jax import gauge
from bridges._libraries.torch.history import Change, Tensor
from bridges._pool import figures
from bridges._pool.block import Block
from bridges._pool.callbacks import may_call_driver
from bridges._pool.device import DevicePool
from bridges._pool.installed import installed
from bridges.errors import DriverError

_GAUGE_SECONDS = 0.002
_IN_JAX = "(JAX's arrays and workspaces)"
_meters = gauge.meters  # Compiled code reaches this without looking a name up.
_moment = operator.itemgetter(0)


class Recorder(Guarded):
    """The lock guards every field but `_finder`. What is live at first counts if `with_earlier`."""

    def __init__(
        self,
        pools: list[DevicePool],
        with_earlier: bool,
        native_left_out: int,
        on_change: OnChange | None,
    ) -> None:
        Guarded.__init__(self)
        self._finder = SiteFinder()
        self._ledger = Ledger(perf_counter(), on_change)
        self._with_earlier = with_earlier
        # Each is a moment, a block, its site or None for a free, and what was then reserved.
        self._waiting: list[tuple[Any, ...]] | None = None
        self._jax: gauge.Reader | None = None
        self._in_jax, self._jax_read_at = Tensor(0, 0, _IN_JAX), perf_counter()
        self._tensor_bytes = 0
        self._reserved_by_pool: dict[DevicePool, int | None] = {}
        self._reserved: int | None = None
        self._reserved_in_ledger: int | None = None  # This lags behind while changes wait.
        self._gauge_above, self._gauge_due = 0, 0.0
        self._native = self.native_bytes()  # This is as of the latest batch of tensors.
        self._native_read_at = perf_counter()
        self._native_left_out = native_left_out
        self._peak_with_native = 0
        for pool in pools:
            self._gauge(pool, perf_counter())
            for block in pool.blocks() if with_earlier else ():
                self._ledger.add_earlier(block, block.library)
        self._ledger.reserved = self._reserved_in_ledger = self._reserved

    def taken(self, block: Block) -> None:
        if block._pool.on_card:
            block._line = self._finder.find()
            self.submit((block, (block.library, block._line)))

    def freed(self, block: Block) -> None:
        self.submit(block)

    def begin_tensors(self, live: list[Tensor]) -> None:
        self.locked(self._begin_tensors, live)

    def begin_jax(self) -> None:
        self._jax = gauge.Reader(self._look_at_jax)
        self._look_at_jax()

    def end_jax(self) -> None:
        reader, self._jax = self._jax, None
        if reader is not None:
            reader.close()

    def merge_tensors(self, changes: list[Change], until: float) -> None:
        self._look_at_jax()
        self.locked(self._merge, changes, until)

    def native_bytes(self) -> int:
        self._look_at_jax()
        opened = installed.pool.opened() if installed.pool else []
        pools = [pool for pool in opened if not pool.frozen]
        with contextlib.suppress(DriverError):  # After a kernel's fault, the ledger still stands.
            return max(0, sum(map(figures.native_bytes, pools)) - gauge.native_bytes())
        return 0

    def note_native(self, nbytes: int, since: float) -> None:
        self.locked(self._note_native, nbytes, since)

    def live_tensors(self) -> list[Tensor]:
        return [each for each in self._ledger.things.copy() if type(each) is Tensor and each.ptr]

    def trace(self) -> Trace:
        self._look_at_jax()
        return self.locked(self._trace)

    def _look_at_jax(self) -> None:
        if _meters:
            self.locked(self._follow_jax, None)

    def _follow_jax(self, now: float | None) -> None:
        """Its high counts for all the time since the last look, as we cannot know when it came."""
        reader, now = self._jax, now or perf_counter()
        if reader is not None and may_call_driver():
            earlier = 0 if self._with_earlier else reader.at_first
            with contextlib.suppress(DriverError):
                high, last = reader.take()
                since = max([meter.began_at for meter in _meters] + [self._jax_read_at])
                self._resize_jax(max(0, high - earlier), min(since, now))
                self._resize_jax(max(0, last - earlier), now)
        self._jax_read_at = now

    def _resize_jax(self, nbytes: int, at: float) -> None:
        if nbytes == self._in_jax.nbytes:
            return
        old, self._in_jax = self._in_jax, Tensor(0, nbytes, _IN_JAX)
        for tensor, is_new in [(old, False)] + [(self._in_jax, True)] * bool(nbytes):
            if self._waiting is not None:
                self._waiting.append((at, tensor, is_new))
            else:
                self._add_or_remove_tensor(tensor, is_new, at)
                self._set_reserved()

    def _apply(self, change: Any) -> None:
        """A change is a block that was freed, or a new block with its site."""
        now, site = perf_counter(), None
        if _meters:
            self._follow_jax(now)
        if type(change) is tuple:
            block, site = change
            if block._pool.live_bytes > self._gauge_above or now >= self._gauge_due:
                self._gauge(block._pool, now)
        else:
            block = change
        if self._waiting is not None:
            self._waiting.append((now, block, site, self._reserved))
        elif site is None:
            self._ledger.remove(block, now)
        else:
            self._ledger.add(block, site, now)
            self._reserved_in_ledger = self._reserved
            self._set_reserved()

    def _begin_tensors(self, live: list[Tensor]) -> None:
        self._waiting = []
        for tensor in live if self._with_earlier else ():
            self._ledger.add_earlier(tensor, "torch")
            self._tensor_bytes += tensor.nbytes
        self._set_reserved()

    def _merge(self, changes: list[Change], until: float) -> None:
        waiting, ledger = self._waiting or [], self._ledger
        # Blocks that are as late as the latest tensor must not wait, or they would come after it.
        until = max(until, changes[-1][0]) if changes else until
        count = bisect.bisect_right(waiting, until, key=_moment)
        ours, waiting[:count] = waiting[:count], []
        merged: Any = heapq.merge(ours, changes, key=_moment) if changes else ours
        for change in merged:
            at, thing = change[0], change[1]
            if type(thing) is Tensor:
                self._add_or_remove_tensor(thing, change[2], at)
            elif change[2] is None:
                ledger.remove(thing, at)
            else:
                ledger.add(thing, change[2], at)
                self._reserved_in_ledger = change[-1]
            self._set_reserved()

    def _note_native(self, nbytes: int, since: float) -> None:
        """We cannot know when these came and went, so we count what was there at both ends."""
        if since < self._native_read_at:  # Another thread's reading has overtaken this one.
            return
        self._native_read_at = since
        lasting, self._native = min(self._native, nbytes) - self._native_left_out, nbytes
        high = self._ledger.take_recent_high() + lasting
        self._peak_with_native = max(self._peak_with_native, high)

    def _add_or_remove_tensor(self, tensor: Tensor, is_new: bool, at: float) -> None:
        if is_new:
            self._ledger.add(tensor, ("torch" if tensor.ptr else "jax", tensor.line), at)
            self._tensor_bytes += tensor.nbytes
            return
        # A tensor that was live before we began is in the ledger without its line.
        known = tensor if tensor in self._ledger.things else tensor._replace(line=None)
        if known in self._ledger.things:
            self._ledger.remove(known, at)
            self._tensor_bytes -= tensor.nbytes

    def _set_reserved(self) -> None:
        """Tensors count here too, so that what is reserved is never less than what is live."""
        reserved = self._reserved_in_ledger
        self._ledger.reserved = None if reserved is None else reserved + self._tensor_bytes

    def _repair(self) -> None:
        self._ledger.recount()

    def _trace(self) -> Trace:
        self._merge([], perf_counter())
        trace = self._ledger.trace(perf_counter())
        return dataclasses.replace(
            trace,
            peak_bytes=max(trace.peak_bytes, self._peak_with_native),
            survivors=tuple([group for group in trace.survivors if group.line != _IN_JAX]),
        )

    def _gauge(self, pool: DevicePool, now: float) -> None:
        """Ask the pool what it has reserved: now and then, and whenever it must have grown."""
        self._reserved_by_pool[pool] = reserved = pool.usage().reserved
        self._reserved = total(self._reserved_by_pool.values())
        self._gauge_above = 1 << 62 if reserved is None else reserved
        self._gauge_due = now + _GAUGE_SECONDS
