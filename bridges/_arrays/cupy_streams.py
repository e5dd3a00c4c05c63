"""Any stream as one of CuPy's."""

from __future__ import annotations

import sys
from typing import Any

from bridges._cuda.streams import as_stream


def as_cupy_stream(stream: object) -> Any:
    """The caller has imported CuPy, and keeps `stream` alive while the result is in use."""
    cuda, known = sys.modules["cupy"].cuda, as_stream(stream)
    if hasattr(cuda.Stream, "from_external"):
        return cuda.Stream.from_external(known)
    return cuda.ExternalStream(known.handle)  # This is CuPy 13's way, which CuPy 14 warns of.
