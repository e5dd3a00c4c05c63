"""The only caller of NVML. As a script, it prints `look` as JSON, and imports nothing of ours."""

from __future__ import annotations

import contextlib
import functools
import json
import sys
from typing import Any


def look(uuid: str) -> tuple[int | None, list[tuple[int, int]]]:
    """A card's free bytes, and the id and bytes of each process there, as far as NVML tells."""
    import pynvml

    free, found = None, []
    with contextlib.suppress(pynvml.NVMLError):
        free = int(pynvml.nvmlDeviceGetMemoryInfo(_card(uuid)).free)
    with contextlib.suppress(pynvml.NVMLError):
        found += pynvml.nvmlDeviceGetComputeRunningProcesses(_card(uuid))
        found += pynvml.nvmlDeviceGetGraphicsRunningProcesses(_card(uuid))
    return free, [(each.pid, each.usedGpuMemory) for each in found if each.usedGpuMemory]


@functools.cache
def _card(uuid: str) -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(uuid)


if __name__ == "__main__":
    sys.path += sys.argv[2:]
    print(json.dumps(look(sys.argv[1])))
