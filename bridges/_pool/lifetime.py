"""The three ways in which CUDA goes away under live arrays: reset, fork and exit.

In each, memory that is gone must never be freed or handed out. The libraries free when an object is
collected, so such objects are kept for good.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from bridges._base.interrupts import is_interrupt, postpone_until_return
from bridges._cuda import api
from bridges._cuda.context import gpus
from bridges._pool.block import Block, Owner, observers
from bridges._pool.device import device_pools, pools_with_regions
from bridges._pool.library import registry
from bridges._pool.recovery import drain_all
from bridges._pool.state import states
from bridges._pool.streams import streams_of
from bridges._pool.ticker import in_background
from bridges.errors import DriverError, StateError


def before_reset(device: int) -> None:
    """Give back what can still be given, and write off the rest."""
    if not (api.is_started() and api.has_context(device)):
        return
    with in_background:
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


def _on_error_in_finalizer(next_hook: Callable[[Any], object], discarded: Any) -> object:
    """In a build with no compiler, Ctrl-C can arrive in our finalizers, and Python discards it."""
    error, traceback = discarded.exc_value, discarded.exc_traceback
    frame = traceback and traceback.tb_frame
    is_ours = frame and frame.f_globals.get("__name__", "").startswith("bridges.")
    if not (
        is_ours and is_interrupt(error) and threading.current_thread() is threading.main_thread()
    ):
        return next_hook(discarded)
    if isinstance(owner := frame.f_locals.get("self"), Owner):
        Owner.__del__(owner)
    return postpone_until_return(error.with_traceback(None))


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
    if inspect.isfunction(Block.release):  # It is not compiled.
        sys.unraisablehook = functools.partial(_on_error_in_finalizer, sys.unraisablehook)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_in_forked_child)
