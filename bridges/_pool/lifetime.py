"""The three ways in which CUDA goes away under live arrays: reset, fork and exit.

In each, memory that is gone must never be freed or handed out. The libraries free when an object is
collected, so such objects are kept for good.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys

from bridges._cuda import api
from bridges._cuda.context import gpus
from bridges._pool import release
from bridges._pool.block import observers
from bridges._pool.device import device_pools, pools_with_regions
from bridges._pool.library import registry
from bridges._pool.recovery import drain_all
from bridges._pool.state import states
from bridges._pool.streams import streams_of
from bridges.errors import DriverError, StateError


def before_reset(device: int) -> None:
    """Give back what can still be given, and write off the rest."""
    if not (api.is_started() and api.has_context(device)):
        return
    with release.lock:
        _close(device)


def _close(device: int) -> None:
    opened = {pool for state in states if (pool := state.if_open(device))}
    with contextlib.suppress(Exception):  # People reset a device to get out of a sticky error.
        drain_all(device)
        for pool in opened:
            pool.trim()
    for pool in opened:
        pool.close()
    for state in states:
        state.forget(device)
    for library in tuple(registry.values()):
        with contextlib.suppress(DriverError):
            library.forget(device)
    if device in streams_of:
        streams_of.pop(device).lose()
    gpus.pop(device, None)


def _freeze() -> None:
    observers.clear()
    for streams in list(streams_of.values()):
        streams.lose()
    for pool in {*pools_with_regions, *device_pools}:
        pool.freeze()


class _LastAtExit:
    """Python drops its exit handlers only after it has run them all, those from before ours too."""

    is_exiting = False

    def __call__(self) -> None:
        self.is_exiting = True

    def __del__(self) -> None:
        if self.is_exiting:
            _freeze()


def _in_forked_child() -> None:
    if api.was_ever_started():
        api.forked()
        _freeze()


def register() -> None:
    """Called before any pool is made."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise StateError(
            "bridges does not support free-threaded Python. Use the ordinary build of Python, or "
            "turn the GIL on with PYTHON_GIL=1."
        )
    _register_once()


@functools.cache
def _register_once() -> None:
    atexit.register(_LastAtExit())
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_in_forked_child)
