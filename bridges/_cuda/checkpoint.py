"""The driver's checkpoint of this process. While it stands, a call to CUDA would wait for good."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from bridges._cuda import api

LEAST_VERSION = 12080  # This is driver 570.
_LOCK_MILLISECONDS = 30_000


class _Gate:
    """Stands in for the driver while we are paused. `on_use` must resume, or else raise."""

    def __init__(self, name: str, on_use: Callable[[], object]) -> None:
        self._name, self._on_use = name, on_use

    def __getattr__(self, function: str) -> Any:
        self._on_use()
        return getattr(getattr(api, self._name), function)


class Checkpoint:
    """No signal handler may run in either of its two steps."""

    def __init__(self, on_use: Callable[[], object]) -> None:
        self._cu, self._quick, self._on_use = api.cu, api.quick, on_use
        self._is_locked = self._is_on_host = False

    def make(self) -> None:
        """If this fails, `restore` undoes what it has done."""
        arguments = self._cu.CUcheckpointLockArgs()
        arguments.timeoutMs = _LOCK_MILLISECONDS
        api.cu, api.quick = _Gate("cu", self._on_use), _Gate("quick", self._on_use)
        api.is_paused = True
        self._call("Lock", arguments)
        self._is_locked = True
        self._call("Checkpoint", None)
        self._is_on_host = True

    def restore(self) -> None:
        """The caller has made sure that the cards have room."""
        if self._is_on_host:
            self._call("Restore", None)
            self._is_on_host = False
        if self._is_locked:
            self._call("Unlock", None)
            self._is_locked = False
        api.cu, api.quick, api.is_paused = self._cu, self._quick, False

    def _call(self, step: str, arguments: object) -> None:
        name = f"cuCheckpointProcess{step}"
        if status := getattr(self._cu, name)(os.getpid(), arguments)[0]:
            raise api.failure(name, status)


def ask_state() -> None:
    """This raises if the process may not use checkpoints at all."""
    api.call("cuCheckpointProcessGetState", os.getpid())
