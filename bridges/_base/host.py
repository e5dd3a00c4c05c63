"""What Linux tells of this process: its room in the host's memory, its mappings and its threads."""

from __future__ import annotations

import contextlib
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# For each version of cgroups: the folder, the limit, the use, and how its figures begin.
_VERSION_2 = "", "memory.max", "memory.current", ""
_VERSION_1 = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
_STACK_WORDS = 128


class Mapping(NamedTuple):
    start: int
    end: int
    is_code: bool
    file: str


def available_bytes() -> int:
    """How much more the process can take, within the limits of all its cgroups."""
    on_machine = 1024 * _figure(PROC / "meminfo", "MemAvailable:")
    return max(0, min([on_machine, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    for line in (PROC / "self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, limit, used, prefix = _VERSION_1 if controllers else _VERSION_2
        own = Path(path.lstrip("/"))
        for folder in [CGROUPS / root / each for each in (own, *own.parents)]:
            with contextlib.suppress(OSError, ValueError):  # It is not there, or has no limit.
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                cached = f"{prefix}active_file", f"{prefix}inactive_file"
                yield room + sum(_figure(folder / "memory.stat", name) for name in cached)


def _figure(path: Path, name: str) -> int:
    found = re.search(rf"^{name}\s+(\d+)", path.read_text() if path.exists() else "", re.M)
    return int(found[1]) if found else 0


def mappings() -> list[Mapping]:
    found = []
    for line in (PROC / "self/maps").read_text(errors="replace").splitlines():
        addresses, rights, *rest = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in addresses.split("-"))
        found.append(Mapping(start, end, "x" in rights, Path("".join(rest[3:])).name))
    return found


def threads() -> dict[int, str]:
    """The name of each, by the id that Linux has for it."""
    found = {}
    for path in PROC.glob("self/task/*/comm"):
        with contextlib.suppress(OSError):  # It has just ended.
            found[int(path.parent.name)] = path.read_text(errors="replace")
    return found


def waits_in(thread: int, code: list[Mapping]) -> str:
    """The library that has called libc to make this thread wait, if it waits and Linux tells us.

    That is the file of the first address on the thread's stack that is in other code than libc's.
    """
    try:
        fields = (PROC / f"self/task/{thread}/syscall").read_text().split()
        with (PROC / "self/mem").open("rb") as memory:
            stack = os.pread(memory.fileno(), 8 * _STACK_WORDS, int(fields[-2], 16))
    except (OSError, IndexError):  # It is running, or has ended.
        return ""
    for (word,) in struct.iter_unpack("Q", stack):
        file = next((each.file for each in code if each.start <= word < each.end), "")
        if file and not re.match(r"lib(c|pthread)[.-]|\[vdso", file):
            return file
    return ""
