"""Replacing methods of other libraries' classes, where they offer no hook."""

from __future__ import annotations

import ctypes
import functools
import gc
from collections.abc import Callable
from typing import Any

from bridges._core import captures
from bridges._core.driver import api
from bridges._core.holding import pause


def replace(owner: type, name: str, value: object) -> None:
    """Like setattr, but also on compiled classes, so that it reaches objects made earlier."""
    gc.get_referents(vars(owner))[0][name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def watch_captures(owner: type, name: str, stream_of: Callable[[Any], Any]) -> None:
    """Hear of every capture begun by the method `name`, in any thread and on any stream."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def begin(self: Any, *args: Any, **kwargs: Any) -> Any:
        api.start()
        with pause():
            captures.in_progress()  # forgets an earlier capture on the same stream
            result = original(self, *args, **kwargs)
            captures.Capture(stream_of(self))
        return result

    replace(owner, name, begin)
