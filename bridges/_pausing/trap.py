"""Holding up a thread that touches memory which the driver's checkpoint has taken away.

The driver holds up most calls of a paused process, but lets `cuEventQuery` through. That reads a
page which is gone until the restore, so the process would die with all its state (driver 580).
"""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import threading

from bridges._base.leak import leak

_SIGACTION_BYTES = 256  # This is more than that structure has on any Linux.


class Trap:
    """A thread that meets a segmentation fault waits for `remove`, and then tries again.

    So a fault that has another cause ends the process as ever, once it has resumed.
    """

    def __init__(self) -> None:
        self.has_caught, self._process = False, os.getpid()
        self._removed = threading.Event()
        self._libc, self._before = ctypes.CDLL(None), ctypes.create_string_buffer(_SIGACTION_BYTES)
        self._libc.sigaction(signal.SIGSEGV, None, self._before)
        _traps[:] = [self]
        self._libc.signal(signal.SIGSEGV, _handler)

    def remove(self) -> None:
        now = ctypes.create_string_buffer(_SIGACTION_BYTES)
        self._libc.sigaction(signal.SIGSEGV, None, now)
        # The handler is the first field. One that the program has set meanwhile stays.
        if ctypes.c_void_p.from_buffer(now).value == ctypes.cast(_handler, ctypes.c_void_p).value:
            self._libc.sigaction(signal.SIGSEGV, self._before, None)
        self._removed.set()

    def hold(self) -> None:
        """Python runs here inside the faulting call, so other threads can have the GIL."""
        self.has_caught = True
        if self._removed.is_set() or self._process != os.getpid() or sys.is_finalizing():
            self.remove()  # There is no resuming to wait for.
        self._removed.wait()


_traps: list[Trap] = []  # This has the latest one.
_handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: _traps[0].hold())
leak(_handler)
