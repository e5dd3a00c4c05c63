"""Hearing when a thread changes its current stream in CuPy, which has no hook for that."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import cupy

from bridges._cuda.streams import PER_THREAD
from bridges._libraries import patches
from bridges._pool.streams import streams_here, streams_of
from bridges.errors import DriverError, StateError


def watch() -> None:
    for name in ("__enter__", "__exit__", "use"):
        patches.wrap(cupy.cuda.stream._BaseStream, name, _switch)
    patches.wrap(threading.Thread, "start", _start_thread)


def is_owner(stream: Any) -> bool:
    """Whether the stream lasts for as long as this object does."""
    is_foreign = getattr(stream, "_foreign_stream_ref", None) is not None
    is_made = isinstance(stream, cupy.cuda.Stream) and getattr(stream, "ptr", 0) > PER_THREAD
    return is_made and not is_foreign


def _switch(original: Callable[..., Any], *args: Any) -> Any:
    try:
        return original(*args)
    finally:
        # The program will meet a broken context, or a stream that it has destroyed, by itself.
        with contextlib.suppress(StateError, DriverError):
            current = cupy.cuda.get_current_stream()
            streams_here().follow(current, current.ptr, is_owner)


def _start_thread(original: Callable[..., Any], *args: Any) -> Any:
    """A new thread is on the default stream, and may work there without ever telling us."""
    for streams in list(streams_of.values()):
        streams.note_new_thread()
    return original(*args)
