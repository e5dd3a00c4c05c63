"""NVML's list of the processes on each card. A test adds to `driver.neighbours`."""

import os
from types import SimpleNamespace


def fake_nvml(driver, nvml):
    def start():
        if driver.own_pid == "no NVML":
            raise nvml.NVMLError(nvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    def processes(device):
        start()
        driver.calls["nvml"] += 1
        others = driver.neighbours if device == 0 else {}
        own = sum(driver.cards[device].taken.values()) - sum(others.values())
        found = {driver.own_pid or os.getpid(): own, **others}
        return [SimpleNamespace(pid=pid, usedGpuMemory=nbytes) for pid, nbytes in found.items()]

    nvml.nvmlInit = start
    nvml.nvmlDeviceGetCount = lambda: 0  # Otherwise Dask would go on to ask much more.
    nvml.nvmlDeviceGetHandleByUUID = lambda name: int(name[-2:])
    nvml.nvmlDeviceGetComputeRunningProcesses = processes
    nvml.nvmlDeviceGetGraphicsRunningProcesses = lambda device: []
