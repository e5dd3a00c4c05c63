"""The processes that use a card, and the room that they leave."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from bridges._cuda import api, nvml
from bridges.errors import StateError


class Process(NamedTuple):
    pid: int
    nbytes: int
    program: str  # Its name, if that is known. Arguments are left out, since they may be secret.


def on(device: int) -> list[Process]:
    """Those that NVML can see, which may be none."""
    return _named(nvml.look(_uuid_of(device))[1])


def room_on(device: int) -> tuple[int, list[Process]]:
    """The free bytes, and the processes. After a first call, this works while we are paused."""
    free, listed = look_from_outside(_uuid_of(device))
    if free is None:
        raise StateError(
            f"NVML does not tell how much of GPU {device} is free, which pausing needs. Check that "
            "nvidia-smi shows the card's memory here."
        )
    return free, _named(listed)


def look_from_outside(card: str) -> Any:
    """The driver holds up NVML too in a process that is paused, so another process asks."""
    command = [sys.executable, "-I", "-S", nvml.__file__, card, *map(str, sys.path)]
    try:
        return json.loads(subprocess.check_output(command, start_new_session=True, timeout=30))
    except (OSError, ValueError, subprocess.SubprocessError):
        return None, []


@functools.cache
def _uuid_of(device: int) -> str:
    """NVML numbers the cards in an order of its own."""
    return f"GPU-{uuid.UUID(bytes=bytes(api.call('cuDeviceGetUuid', device).bytes))}"


def _named(listed: list[tuple[int, int]]) -> list[Process]:
    nbytes = dict(listed)
    # Unless we find ourselves, the ids are of another namespace, and would name the wrong programs.
    are_ours = os.getpid() in nbytes
    return [Process(pid, size, _program(pid) if are_ours else "") for pid, size in nbytes.items()]


def _program(pid: int) -> str:
    try:
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").removesuffix("\n")
    except OSError:
        return ""
