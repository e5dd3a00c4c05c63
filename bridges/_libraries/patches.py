"""Replacing parts of other libraries, where they offer no hook.

A new version of a library may have renamed or reshaped what we replace. So every patch is made
inside `feature()`, and one that does not fit turns off that feature alone.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import gc
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from bridges._cuda.streams import handle_of
from bridges._pool.library import Library
from bridges._pool.pauses import let_others_finish
from bridges._pool.streams import streams_here

# What looking for a name that is gone, or using one that has changed, can raise.
MISFITS = AttributeError, ImportError, LookupError, TypeError


@contextlib.contextmanager
def feature(library: Library, name: str) -> Iterator[None]:
    """If the block does not fit the library, the rest of it is skipped and the snapshot says so."""
    try:
        yield
    except MISFITS as error:
        library.features_off[name] = str(error)


class Patch:
    """One attribute of a class or module, which must exist. Nothing changes until `apply`."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        getattr(owner, name)  # This gives the clearer message if the name is gone.
        self.original: Any = inspect.getattr_static(owner, name)
        if not (callable(self.original) or inspect.isdatadescriptor(self.original)):
            raise TypeError(f"{name} is no longer a function or a property")
        self._is_inherited = name not in vars(owner)
        self._ours: object = None

    def apply(self, replacement: object) -> None:
        self._ours = replacement
        _set(self._owner, self._name, replacement)

    def undo(self) -> None:
        """Put the original back, unless somebody else has replaced ours since."""
        if self._ours is not None and vars(self._owner).get(self._name) is self._ours:
            if self._is_inherited:
                delattr(self._owner, self._name)
            else:
                _set(self._owner, self._name, self.original)
        self._ours = None


def _set(owner: Any, name: str, value: object) -> None:
    """Like setattr, but also on compiled classes, so that it reaches objects made earlier."""
    if isinstance(owner, type):
        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))
    else:
        setattr(owner, name, value)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> Patch:
    """Have `wrapper(original, *args, **kwargs)` called in place of a function or method."""
    patch, original = Patch(owner, name), getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    patch.apply(wrapped)
    return patch


def watch_captures(owner: type, begins: str, ends: str, stream_of: Callable[[Any], Any]) -> None:
    """Hear of every capture between the two named methods, in any thread and on any stream."""

    def begin(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        streams = streams_here()
        with streams.beginning_capture():
            result = original(self, *args, **kwargs)
        streams.begin_capture(handle_of(stream_of(self)))
        return result

    def end(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        streams, handle = streams_here(), handle_of(stream_of(self))
        let_others_finish()  # They may have been left a free that this thread made in the capture.
        try:
            return original(self, *args, **kwargs)
        finally:
            streams.end_capture_on(handle)

    wrap(owner, ends, end)
    wrap(owner, begins, begin)


CAPTURES = "keeping the arrays that are dropped during its captures"
