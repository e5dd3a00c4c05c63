"""Holding back every fence for a while, as a graph capture and `defer_cleanup()` need."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from bridges._cuda import captures
from bridges._engine.engine import engines


@contextlib.contextmanager
def pause() -> Iterator[None]:
    """Hold all that is freed, and record no fence, in any thread. Pauses may nest."""
    token = object()
    try:
        captures.pauses.append(token)
        for engine in engines.copy():
            engine.locked(bool)  # This lets a fence or a trim that is under way finish.
        yield
    finally:
        with contextlib.suppress(ValueError):
            captures.pauses.remove(token)
        for engine in engines.copy():
            engine.advance()
