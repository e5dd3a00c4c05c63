"""Finding the user's own line on the stack."""

from __future__ import annotations

import contextlib
import functools
import sys
from pathlib import Path
from types import FrameType
from typing import Any

_NOT_THE_USERS = frozenset(
    "bridges contextlib cuda cudf cuml cupy cupy_backends cupyx dask functools numba "
    "numba_cuda_mlir numpy pandas pylibcudf rmm torch jax jaxlib "
    "IPython ipykernel runpy tornado traitlets zmq".split()
)

NO_LINE = "a thread with no Python line"

# For each instruction: its library and line, and its code, which is thereby kept alive.
_Instructions = dict[int, tuple[tuple[str, str], object]]


def is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in _NOT_THE_USERS


class SiteFinder:
    """Names the line of the user's that is allocating. Any thread may use it without a lock.

    Looking at each frame of the stack would cost more than all the rest of tracking. So for each
    library we first try the depth at which its last allocation found the user. An instruction that
    has allocated from that depth before is taken as proof.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[str, int], _Instructions] = {}
        self._guesses: dict[str, tuple[int, _Instructions]] = {}

    def find(self, library: str) -> tuple[str, str]:
        try:
            depth, known = self._guesses[library]
            frame: FrameType | None = sys._getframe(depth)
            return known[_instruction(frame)][0]
        except (KeyError, ValueError):
            pass
        frame, depth = sys._getframe(0), 0
        while frame is not None and not is_users(frame):
            frame, depth = frame.f_back, depth + 1
        if frame is None:
            return library, NO_LINE
        known = self._known.setdefault((library, depth), {})
        self._guesses[library] = depth, known
        if _instruction(frame) not in known:
            line = describe(frame.f_code.co_filename, frame.f_lineno)
            known[_instruction(frame)] = (library, line), frame.f_code
        return known[_instruction(frame)][0]


def users_line() -> str:
    return SiteFinder().find("")[1]


def _instruction(frame: Any) -> int:
    """A code object holds its instructions, so this is one address for as long as that lives."""
    return id(frame.f_code) + frame.f_lasti  # type: ignore[no-any-return]


def shell() -> Any:
    """The running IPython shell, if there is one."""
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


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
