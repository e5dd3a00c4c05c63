"""Ctrl-C, or any other signal, that arrives where no exception may be raised.

Python discards an exception that is raised in a finalizer. Compiled code runs no signal handler,
but the Python code that it calls may. So a free catches whatever is raised under it, and has it
raised again in the program's own code.
"""

from __future__ import annotations

import ctypes
import functools
import logging
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")
_log = logging.getLogger("bridges")
_pointer, _object = ctypes.c_void_p, ctypes.py_object
_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, _pointer, _object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)
_raise_in_thread = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, _object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)
_IS_TRUE = ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, _pointer)
_main_thread = threading.main_thread


class _Postponed:
    """A pending call must be a C function. `PyObject_IsTrue` of this is one that raises."""

    def __init__(self) -> None:
        self.errors: list[BaseException] = []

    def __bool__(self) -> bool:
        raise self.errors.pop(0)


_postponed = _Postponed()


class _RaisesWhenDropped:
    """Its finalizer runs no Python code, in which the pending call would come too soon."""

    __del__: Any = staticmethod(functools.partial(_add_pending_call, _IS_TRUE, _postponed))


def postpone_until_return(error: BaseException) -> object:
    """Return the result to C code in the main thread. `error` is raised once that drops it."""
    _postponed.errors.append(error)
    return _RaisesWhenDropped()


def raise_later(error: BaseException) -> None:
    """Raise `error` in this thread as soon as it next runs Python code."""
    try:
        in_main_thread = threading.get_ident() == _main_thread().ident
    except BaseException as newer:  # A second signal arrived during that question.
        in_main_thread, error = True, newer
    if in_main_thread:
        _postponed.errors.append(error)
        _add_pending_call(_IS_TRUE, _postponed)
    else:
        _raise_in_thread(threading.get_ident(), type(error))


def is_interrupt(error: BaseException) -> bool:
    """Whether `error` came from outside, such as from a signal handler, and is not a failure."""
    if not isinstance(error, Exception):
        return True
    # A signal handler is told apart by its argument, which is the frame that it interrupted.
    for frame, _ in traceback.walk_tb(error.__traceback__):
        for value in list(frame.f_locals.values()):
            for argument in value if type(value) is tuple else (value,):
                if argument is not None and argument is frame.f_back:
                    return True
    return False


def finish_first(work: Callable[..., Result], *args: Any) -> Result:
    """C++ would turn an interrupt into a RuntimeError, so one is raised after C++ has returned."""
    try:
        return work(*args)
    except BaseException as error:
        if not is_interrupt(error):
            raise
        interrupt = error
    try:
        return work(*args)
    finally:
        raise_later(interrupt)


def absorb(error: BaseException) -> None:
    """Deal with an exception in code that must not raise: postpone an interrupt, log a failure."""
    try:
        if not is_interrupt(error):
            _log.info("freed blocks stay held, because giving them back failed", exc_info=error)
            return
    except BaseException as newer:
        error = newer
    raise_later(error)
