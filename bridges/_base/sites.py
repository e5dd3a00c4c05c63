"""Finding the user's own line on the stack."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

_NOT_THE_USERS = frozenset(
    "bridges contextlib cuda cudf cuml cupy cupy_backends cupyx dask functools numba "
    "numba_cuda_mlir numpy pandas pylibcudf rmm torch jax jaxlib warp "
    "IPython ipykernel runpy tornado traitlets zmq".split()
)

NO_LINE = "a thread with no Python line"


def is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in _NOT_THE_USERS


class SiteFinder:
    """Names the line of the user's that is allocating. Any thread may use it without a lock."""

    def __init__(self) -> None:
        # These go by the id of a code object, which is slow to hash. Each entry keeps its code.
        self._codes: dict[int, tuple[dict[int, str] | None, object]] = {}

    def find(self) -> str:
        frame: FrameType | None = sys._getframe(0)
        while frame is not None:
            known = self._codes.get(id(frame.f_code))
            if known is None:
                known = self._codes[id(frame.f_code)] = (
                    {} if is_users(frame) else None,
                    frame.f_code,
                )
            lines = known[0]  # A library's code has none.
            if lines is not None:
                if frame.f_lasti not in lines:
                    lines[frame.f_lasti] = describe(frame.f_code.co_filename, frame.f_lineno)
                return lines[frame.f_lasti]
            frame = frame.f_back
        return NO_LINE


def users_line() -> str:
    return SiteFinder().find()


def shell() -> Any:
    """The running IPython shell, if there is one."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def on_shell_event(event: str, callback: Callable[..., object]) -> None:
    """Have IPython call `callback`, if it is running and does not do so already."""
    running = shell()
    if running and callback not in running.events.callbacks[event]:
        running.events.register(event, callback)


def describe(filename: str, number: int | None) -> str:
    if cell := shell() and shell().compile.format_code_name(filename):
        return f"{' '.join(cell)}, line {number}"
    # This fails for a file outside the working directory, and if that directory is gone.
    with contextlib.suppress(OSError, ValueError):
        filename = str(Path(filename).relative_to(Path.cwd()))
    return f"{filename}:{number}"


@functools.lru_cache(4096)
def is_users_file(filename: str) -> bool:
    """Like `is_users`, for a stack of which only the file names were kept."""
    if filename == "<frozen runpy>":
        return False
    for package in _NOT_THE_USERS:
        module = sys.modules.get(package)
        folders = tuple([f"{folder}/" for folder in getattr(module, "__path__", ())])
        if filename.startswith(folders) or filename == getattr(module, "__file__", None):
            return False
    return True
