"""The timeline as a chart. matplotlib is imported only here, and only when one is drawn."""

from __future__ import annotations

import base64
import importlib
import importlib.util
import io
from types import ModuleType
from typing import Any

from bridges._base.sizes import GIB, KIB, MIB
from bridges._inspect.records import Trace
from bridges.errors import MissingPackageError

_INCHES = 7.2, 2.6
_COLOURS = "#3b82f6", "#f59e0b", "#14b8a6", "#a855f7", "#ef4444", "#84cc16", "#64748b"
HOW_TO_GET = "Plots need matplotlib: pip install matplotlib"


def available() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def _matplotlib(module: str) -> ModuleType:
    if not available():
        raise MissingPackageError(HOW_TO_GET)
    return importlib.import_module(f"matplotlib.{module}")


def on_screen(trace: Trace, axes: Any) -> Any:
    if axes is None:
        _, axes = _matplotlib("pyplot").subplots(figsize=_INCHES, layout="constrained")
    return _draw(trace, axes)


def as_html(trace: Trace) -> str:
    if not available():
        return HOW_TO_GET
    figure = _matplotlib("figure").Figure(figsize=_INCHES, layout="constrained")
    _draw(trace, figure.add_subplot())
    out = io.BytesIO()
    figure.savefig(out, format="png", dpi=130)
    source = f"data:image/png;base64,{base64.b64encode(out.getvalue()).decode()}"
    style = "width:720px;max-width:100%;margin-top:10px"
    return f'<img alt="Live GPU memory over time" style="{style}" src="{source}">'


def _draw(trace: Trace, axes: Any) -> Any:
    samples = trace.timeline
    top = max(max(sum(s.live_bytes.values()), s.reserved_bytes or 0) for s in samples)
    unit, name = (GIB, "GiB") if top >= GIB else (MIB, "MiB") if top >= MIB else (KIB, "KiB")
    seconds = [sample.seconds for sample in samples]
    libraries = sorted({library for sample in samples for library in sample.live_bytes})
    if libraries:
        layers = [[s.live_bytes.get(library, 0) / unit for s in samples] for library in libraries]
        axes.stackplot(seconds, layers, labels=libraries, step="post", colors=_COLOURS, linewidth=0)
    if any(sample.reserved_bytes is not None for sample in samples):
        reserved = [(sample.reserved_bytes or 0) / unit for sample in samples]
        axes.step(seconds, reserved, where="post", color="gray", linestyle="--", label="reserved")
    axes.set(xlabel="seconds", ylabel=name, ylim=(0, 1.08 * top / unit or 1))
    axes.margins(x=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return axes
