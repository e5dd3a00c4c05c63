"""Telling whether a free may call the driver: not in a stream callback, and not while paused.

CUDA runs callbacks in a thread of its own. So a thread is safe if Python started it, or if it has
asked us for something that needs the driver.
"""

from __future__ import annotations

import threading

from bridges._cuda import api

_pythons_threads = vars(threading)["_active"]
_ForeignThread = vars(threading)["_DummyThread"]
_this_thread = threading.local()


def note_driver_call() -> None:
    _this_thread.has_called = True


def may_call_driver() -> bool:
    if api.is_paused:
        return False
    thread = _pythons_threads.get(threading.get_ident())
    if thread is not None and type(thread) is not _ForeignThread:
        return True
    return hasattr(_this_thread, "has_called")
