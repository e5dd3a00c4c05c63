"""Telling a leak from what is only cached or waiting to be collected."""

from __future__ import annotations

import dataclasses
import gc

from bridges._clients import session
from bridges._clients.numba import flavour, heap
from bridges._core import loans
from bridges._core.client import clients, statuses
from bridges._core.driver import api
from bridges._insight import tables
from bridges._insight.holders import holders
from bridges._insight.records import Trace
from bridges._insight.tracking import track
from bridges._reports import text


def departed() -> list[str]:
    records = statuses(session.pool, api.current_device()) if session.pool else {}
    attached = (name for name in records if name in clients and clients[name].pool)
    return [f"{name}: {records[name].reason}" for name in attached if not records[name].shared]


class LeakCheck:
    """After its block has ended without an error, `report` describes the leaks, or is empty."""

    report = ""

    def __enter__(self) -> LeakCheck:
        self._tracker = track().__enter__()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        try:
            if error is None and self._leaks():
                gc.collect()
                for client in tuple(clients.values()):
                    client.empty_cache()
                loans.drain()
                if trace := self._leaks():
                    parts = [tables.survivors(trace), *tables.holders(holders())]
                    self.report = f"GPU memory leaked. {text.render(parts)}"
            if error is None and not self.report and (gone := departed()):
                self.report = "Leaks cannot be seen: " + "; ".join(gone)
        finally:
            self._tracker.__exit__()

    def _leaks(self) -> Trace | None:
        # The array in which kernels count is made on first use, and lives on.
        for array in (array for numba in flavour.imported() for array in heap.counters(numba)):
            self._tracker._ignore(getattr(array.gpu_data, "_block", None))
        trace = self._tracker._trace()
        if "torch" in clients and clients["torch"].pool is session.pool:
            trace = dataclasses.replace(trace, native_growth=0)  # it keeps workspaces for good
        in_kernels = trace.nrt is not None and trace.nrt.leaked > 0
        return trace if trace.survivors or trace.native_growth or in_kernels else None
