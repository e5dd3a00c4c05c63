"""Telling a leak from what is only cached or waiting to be collected."""

from __future__ import annotations

import dataclasses
import gc
import sys
from collections.abc import Callable

from bridges._arrays import numbas
from bridges._base.sizes import Share, in_bytes
from bridges._cuda import api
from bridges._inspect import tables
from bridges._inspect.holders import holders
from bridges._inspect.records import Trace
from bridges._inspect.search.findings import Findings
from bridges._inspect.tracking import Tracker
from bridges._libraries.numba import heap
from bridges._pool.installed import installed
from bridges._pool.library import registry, statuses
from bridges._pool.recovery import drain_all, empty_caches
from bridges._reports import text
from bridges._reports.snapshot import NATIVE, Group


def departed() -> list[str]:
    records = statuses(installed.pool, api.current_device()) if installed.pool else {}
    attached = (name for name in records if name in registry and registry[name].pool)
    attached = (name for name in attached if not registry[name].optional)
    return [f"{name}: {records[name].reason}" for name in attached if not records[name].shared]


def _addresses_of_tensors() -> set[int]:
    kind = getattr(sys.modules.get("torch"), "Tensor", ())
    findings = Findings()
    findings.search(("", thing) for thing in gc.get_objects() if issubclass(type(thing), kind))
    findings.search_graphs()
    return set(findings.memories)


class LeakCheck:
    """After its block has ended without an error, `report` describes the leaks, or is empty.

    What one line leaves is a leak if it is over the size `allowed`, and `filter_fn` says so of it.
    """

    report = ""

    def __init__(
        self, with_tensors: bool, allowed: int | Share, filter_fn: Callable[[Group], object]
    ) -> None:
        self._with_tensors, self._allowed, self._filter_fn = with_tensors, allowed, filter_fn

    def __enter__(self) -> LeakCheck:
        self._tracker = Tracker(with_tensors=self._with_tensors).__enter__()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None and self._leaks():
                gc.collect()
                empty_caches(api.current_device())
                drain_all(with_pinned=False)
                if self._with_tensors:
                    # PyTorch keeps workspaces for good, and no tensor refers to those.
                    self._tracker._ignore_tensors(but_those_at=_addresses_of_tensors())
                if trace := self._leaks():
                    parts = [tables.survivors(trace), *tables.holders(holders())]
                    self.report = f"GPU memory leaked. {text.render(parts)}"
            if error is None and not self.report and (gone := departed()):
                self.report = "Leaks cannot be seen: " + "; ".join(gone)
        finally:
            self._tracker.__exit__()

    def _leaks(self) -> Trace | None:
        # The array in which kernels count is made on first use, and lives on.
        for array in (array for numba in numbas.imported() for array in heap.counters(numba)):
            self._tracker._ignore(getattr(array.gpu_data, "block", None))
        trace = self._tracker._trace()
        native = Group("native", NATIVE, trace.native_growth, 0)
        # PyTorch and JAX keep workspaces for good, and natively those cannot be told from leaks.
        has_workspaces = any(library.is_native for library in registry.values())
        trace = dataclasses.replace(
            trace,
            survivors=tuple(filter(self._is_leak, trace.survivors)),
            native_growth=native.nbytes if not has_workspaces and self._is_leak(native) else 0,
        )
        in_kernels = trace.nrt is not None and trace.nrt.leaked > 0
        return trace if trace.survivors or trace.native_growth or in_kernels else None

    def _is_leak(self, left: Group) -> bool:
        if left.nbytes <= 0:
            return False
        allowed = in_bytes(self._allowed, api.card_bytes(api.current_device()))
        return left.nbytes > allowed and bool(self._filter_fn(left))
