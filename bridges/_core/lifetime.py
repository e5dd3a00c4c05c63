"""The three ways in which CUDA goes away under live arrays: reset, fork and exit.

In each, memory that is gone must never be freed or handed out. The libraries free when an object is
collected, so such objects are made immortal.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os

from bridges._core import captures, loans
from bridges._core.block import observers
from bridges._core.client import clients
from bridges._core.driver import api
from bridges._core.driver.context import gpus
from bridges._core.holding import holdings
from bridges._core.lane import Lane
from bridges._core.recovery import drain_all, lanes
from bridges.errors import DriverError


def leak(thing: object) -> None:
    """Keep `thing` from ever being collected, even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def before_reset(device: int) -> None:
    """Give back what can still be given, and write off the rest."""
    if not (api.device_count and api.has_context(device)):
        return
    here = [lane for lane in list(lanes) if lane.device == device]
    with contextlib.suppress(Exception):  # people reset a device to get out of a sticky error
        drain_all(device)
        for lane in here:
            lane.trim()
    survivors = [lane.holding for lane in here if lane.pool._survives_reset]
    for holding in holdings.copy():
        if holding.device == device and (holding not in survivors or holding.chunks()):
            leak((holding, holding.freeze()))
            holdings.discard(holding)
    for lane in here:
        _close(lane)
    for client in tuple(clients.values()):
        with contextlib.suppress(DriverError):
            client.forget(device)
    loans.forget(device)
    gpus.pop(device, None)


def _close(lane: Lane) -> None:
    pool = lane.pool
    if pool._survives_reset:
        lane.holding.configure(0, lane.holding.safe)
    else:
        lane.holding.frozen = True
        for block in lane.blocks():
            leak(block._chunk)
            block._chunk = None
            del pool.allocations[block.ptr]
    with gpus[lane.device].current():
        pool._lose(lane.device)
    del pool._lanes[lane.device]
    lanes.discard(lane)


def _freeze() -> None:
    observers.clear()
    captures.active.clear()
    leak(list(lanes))
    for holding in holdings.copy():
        leak((holding, holding.freeze()))


def _in_forked_child() -> None:
    api.forked()
    _freeze()


@functools.cache
def register() -> None:
    atexit.register(_freeze)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_in_forked_child)
