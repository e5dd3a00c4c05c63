"""Asking for PyTorch's `cudaMallocAsync` backend, which allocates from the driver's pool.

PyTorch reads the choice from the environment as it loads. So the variable is set early in its
import and taken back at the end, and no child process inherits it.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator

# PyTorch imports this before it loads its compiled libraries.
EARLY_MODULE = "torch._utils_internal"
ASYNC = "cudaMallocAsync"
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # In PyTorch's order of precedence.
_CHOSE_A_BACKEND = re.compile(r"backend\s*:|expandable_segments\s*:\s*True")

_changed: list[tuple[str, str | None]] = []  # The variable that we set, and its earlier value.
_about_to_share: list[object] = []


def ask_for_async() -> None:
    """PyTorch is being imported. A backend that the user has chosen stays."""
    if "torch._C" in sys.modules or _changed:
        return
    if not any(_CHOSE_A_BACKEND.search(os.environ.get(name, "")) for name in VARIABLES):
        name = next((name for name in VARIABLES if name in os.environ), VARIABLES[0])
        _changed.append((name, os.environ.get(name)))
        os.environ[name] = ",".join(filter(None, (os.environ.get(name), f"backend:{ASYNC}")))


def take_back() -> None:
    while _changed:
        name, before = _changed.pop()
        os.environ.pop(name, None)
        if before is not None:
            os.environ[name] = before


@contextlib.contextmanager
def for_the_import(wanted: bool) -> Iterator[None]:
    """For an import of PyTorch that we make ourselves, before the new pool is installed."""
    _about_to_share.append(wanted)
    try:
        yield
    finally:
        _about_to_share.pop()
        take_back()


def is_wanted(by_the_installed_pool: bool) -> bool:
    return bool(_about_to_share[-1]) if _about_to_share else by_the_installed_pool


def current() -> str | None:
    """The backend of the PyTorch that is imported, or None if there is none with CUDA."""
    torch = sys.modules.get("torch")
    if torch is None or "torch.cuda" not in sys.modules or not torch.version.cuda:
        return None
    return str(torch.cuda.get_allocator_backend())
