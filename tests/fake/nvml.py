"""NVML's list of the processes on each card. A test adds to `driver.neighbours`."""

import os
import threading
from types import SimpleNamespace

from tests.fake.hardware import CARD_BYTES

_outside = threading.local()


def fake_looking(_, processes):
    """Another process would not see this driver, so this thread plays its part."""

    def look(card):
        try:
            _outside.is_so = True
            return processes.nvml.look(card)
        finally:
            _outside.is_so = False

    look.real, processes.look_from_outside = processes.look_from_outside, look


def fake_nvml(driver, nvml):
    def start():
        if not getattr(_outside, "is_so", False):
            driver.refuse_if_locked("NVML")
        if driver.own_pid == "no NVML":
            raise nvml.NVMLError(nvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    def processes(device):
        start()
        driver.calls["nvml"] += 1
        others = driver.neighbours if device == 0 else {}
        found = {driver.own_pid or os.getpid(): driver.own_bytes(device), **others}
        return [SimpleNamespace(pid=pid, usedGpuMemory=nbytes) for pid, nbytes in found.items()]

    def memory(device):
        return SimpleNamespace(free=CARD_BYTES - sum(it.usedGpuMemory for it in processes(device)))

    nvml.nvmlDeviceGetMemoryInfo = memory
    nvml.nvmlInit = start
    nvml.nvmlDeviceGetCount = lambda: 0  # Otherwise Dask would go on to ask much more.
    nvml.nvmlDeviceGetHandleByUUID = lambda name: int(name[-2:])
    nvml.nvmlDeviceGetComputeRunningProcesses = processes
    nvml.nvmlDeviceGetGraphicsRunningProcesses = lambda device: []
