"""Finding the user's own line on the stack."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from types import FrameType
from typing import Any

_NOT_THE_USERS = frozenset(
    "bridges contextlib cuda cudf cuml cupy cupy_backends cupyx dask functools numba "
    "numba_cuda_mlir numpy pandas pylibcudf rmm torch "
    "IPython ipykernel tornado traitlets zmq".split()
)


NO_LINE = "a thread with no Python line"


def is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in _NOT_THE_USERS


def users_frame(frame: FrameType | None) -> tuple[FrameType | None, int]:
    """The nearest frame of the user's, from `frame` outwards, and how many steps away it is."""
    steps = 0
    while frame is not None and not is_users(frame):
        frame, steps = frame.f_back, steps + 1
    return frame, steps


def shell() -> Any:
    """The running IPython shell, if there is one."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def describe(frame: FrameType) -> str:
    filename, number = frame.f_code.co_filename, frame.f_lineno
    if cell := shell() and shell().compile.format_code_name(filename):
        return f"{' '.join(cell)}, line {number}"
    with contextlib.suppress(OSError, ValueError):  # outside the working directory, or that is gone
        filename = str(Path(filename).relative_to(Path.cwd()))
    return f"{filename}:{number}"
