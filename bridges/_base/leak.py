"""Keeping an object alive for good, because collecting it would free memory that is gone."""

import ctypes


def leak(thing: object) -> None:
    """Keep `thing` from ever being collected, even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
