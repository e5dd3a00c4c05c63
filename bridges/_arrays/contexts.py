"""Finding Numba's context for the calling thread, which Numba takes microseconds to do."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from bridges._arrays.numbas import NumbaPackage
from bridges._cuda import api


class Contexts:
    def __init__(self, numba: NumbaPackage) -> None:
        self._numba = numba
        self._ask_numba = numba.module("cudadrv.devices").get_context
        self._devices: dict[int, Any] = {}  # Numba's device, by the handle of its primary context.

    def current(self) -> tuple[Any, int]:
        """The context and the number of its device. As in Numba, a thread with none gets one."""
        device = self._known_device()
        if device is not None:
            return device.primary_context, device.id
        context = self._ask_numba()
        api.start()
        device = self._numba.driver.driver.devices[context.device.id]
        self._devices[int(context.handle)] = device
        return context, device.id

    def look_up(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Replaces what `get_context()` calls, unless the thread has a context attached."""

        def look_up(runtime: Any, devnum: Any) -> Any:
            return self._prepared() or original(runtime, devnum)

        return functools.update_wrapper(look_up, original)

    def ensure(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Replaces what attaches the context during each function that needs one."""

        def ensure_context(runtime: Any) -> Any:
            before = getattr(runtime._tls, "attached_context", None)
            context = before or self._prepared()
            return (
                original(runtime) if context is None else _Attached(runtime._tls, before, context)
            )

        return functools.update_wrapper(ensure_context, original)

    def _prepared(self) -> Any:
        device = self._known_device()
        if device is None:
            return None
        device.primary_context.prepare_for_use()
        return device.primary_context

    def _known_device(self) -> Any:
        if not api.device_count:
            return None
        status, handle = api.quick.cuCtxGetCurrent()
        device = None if status else self._devices.get(int(handle))
        return None if device is None or device.primary_context is None else device

    def forget(self) -> None:
        """A device is about to be reset, after which its handle may be given to another."""
        self._devices.clear()


class _Attached:
    def __init__(self, thread: Any, before: Any, context: Any) -> None:
        self._thread, self._before, self._context = thread, before, context

    def __enter__(self) -> None:
        self._thread.attached_context = self._context

    def __exit__(self, *_: object) -> None:
        self._thread.attached_context = self._before
