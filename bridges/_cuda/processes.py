"""The processes that use a card, from NVML. This is the only caller of NVML."""

from __future__ import annotations

import functools
import os
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from bridges._cuda.api import call
from bridges.errors import StateError


class Process(NamedTuple):
    pid: int
    nbytes: int
    program: str  # Its name, if that is known. Arguments are left out, since they may be secret.


def on(device: int) -> list[Process]:
    """Those that NVML can see, which may be none."""
    import pynvml

    if (card := _card(device)) is None:
        return []
    try:
        found = pynvml.nvmlDeviceGetComputeRunningProcesses(card)
        found += pynvml.nvmlDeviceGetGraphicsRunningProcesses(card)
    except pynvml.NVMLError:
        return []
    nbytes = {each.pid: each.usedGpuMemory for each in found if each.usedGpuMemory}
    # Unless we find ourselves, the ids are of another namespace, and would name the wrong programs.
    are_ours = os.getpid() in nbytes
    return [Process(pid, size, _program(pid) if are_ours else "") for pid, size in nbytes.items()]


def free_bytes(device: int) -> int:
    """Once `on` or this has been called for a device, neither calls CUDA again."""
    import pynvml

    try:
        if (card := _card(device)) is not None:
            return int(pynvml.nvmlDeviceGetMemoryInfo(card).free)
    except pynvml.NVMLError:
        pass
    raise StateError(
        f"NVML does not tell how much of GPU {device} is free, which pausing needs. Check that "
        "nvidia-smi shows the card's memory here."
    )


@functools.cache
def _card(device: int) -> Any:
    """NVML numbers the cards in an order of its own, so this one is found by its UUID."""
    import pynvml

    name = uuid.UUID(bytes=bytes(call("cuDeviceGetUuid", device).bytes))
    try:
        pynvml.nvmlInit()
        return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{name}")
    except pynvml.NVMLError:
        return None


def _program(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").removesuffix("\n")
    except OSError:
        return ""
