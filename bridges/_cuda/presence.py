"""Telling whether CUDA will work in this process, without starting it.

Starting CUDA fixes the visible devices and rules out forking, so `install()` avoids it if it can.
"""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from bridges._cuda import api

DEVICE_FILES = Path("/dev")
GPU_DESCRIPTIONS = Path("/proc/driver/nvidia/gpus")
# compute-sanitizer sets this for the program that it runs, and for that program's children.
UNDER_SANITIZER = "NV_SANITIZER_INJECTION_PORT_BASE" in os.environ


def check() -> None:
    """Raise what `api.start` would. Where that cannot be told otherwise, CUDA is started."""
    if api.is_started():
        return
    is_forked = api.was_ever_started() or _parent_had_started_cuda()
    if is_forked or not (api.is_driver_there() and _some_gpu_is_visible()):
        api.start()


def most_devices() -> int:
    """The number of devices that CUDA has, or at most will have once it starts."""
    return api.device_count if api.is_started() else _usable_gpus()


def _usable_gpus() -> int:
    names = (path for path in DEVICE_FILES.glob("nvidia[0-9]*") if path.name[6:].isdigit())
    count = 0
    for path in names:
        with contextlib.suppress(OSError):  # A job scheduler lists all, but lets only some open.
            os.close(os.open(path, os.O_RDWR))
            count += 1
    return count


def _some_gpu_is_visible() -> bool:
    """CUDA reads its list of devices up to the first entry that is wrong, so the first decides."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    count = _usable_gpus()
    if re.fullmatch(r"[0-9]+", first):
        return int(first) < count
    if count and re.fullmatch(r"GPU-[0-9a-f-]+", first):  # The start of a UUID is enough.
        with contextlib.suppress(OSError):
            descriptions = [path.read_text() for path in GPU_DESCRIPTIONS.glob("*/information")]
            return not descriptions or any(first in each for each in descriptions)
    return bool(count) and first.startswith("MIG-")


def _parent_had_started_cuda() -> bool:
    """CUDA opens this file as it starts. If it is open while CUDA is not, it was inherited."""
    for descriptor in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if "nvidia-uvm" in os.readlink(descriptor):
                return True
    return False
