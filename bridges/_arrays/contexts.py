"""Finding Numba's context for the calling thread, which Numba takes microseconds to do."""

from __future__ import annotations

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
        if api.device_count:
            status, handle = api.cu.cuCtxGetCurrent()
            device = None if status else self._devices.get(int(handle))
            if device is not None and device.primary_context is not None:
                return device.primary_context, device.id
        context = self._ask_numba()
        api.start()
        device = self._numba.driver.driver.devices[context.device.id]
        self._devices[int(context.handle)] = device
        return context, device.id

    def forget(self) -> None:
        """A device is about to be reset, after which its handle may be given to another."""
        self._devices.clear()
