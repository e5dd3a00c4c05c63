"""Checking the peak of what a stretch of code allocates against a limit."""

from __future__ import annotations

from bridges._base.sizes import Share, in_bytes, pretty
from bridges._cuda import api
from bridges._inspect import tables
from bridges._inspect.tracking import Tracker
from bridges._reports import text


class PeakCheck:
    """After its block has ended, `report` names the lines at the peak, or is empty if that fits."""

    report = ""

    def __init__(self, limit: int | Share) -> None:
        self._limit = limit
        self._tracker = Tracker(with_earlier=False)

    def __enter__(self) -> PeakCheck:
        self._tracker.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._tracker.__exit__()
        trace = self._tracker._trace()
        if trace.peak_bytes:
            limit = in_bytes(self._limit, api.card_bytes(api.current_device()))
            if trace.peak_bytes > limit:
                lines = text.render(tables.trace(trace)[:1])
                self.report = f"GPU memory passed the limit of {pretty(limit)}. {lines}"
