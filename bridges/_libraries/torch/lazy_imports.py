"""Keeping a reading of PyTorch's memory history from importing its compiler.

To describe a stack, PyTorch asks whether it has an attribute `_inductor`, and the question imports
that module. This takes seconds. Worse, we read in a thread of our own, and an import there breaks
the program's import of the same circular modules, which making an optimizer is enough to cause.
"""

from __future__ import annotations

import sys
from typing import Any

from bridges._libraries import patches

_READER = "torch.cuda.memory"  # The question comes from C++ that this module has called.


class LazyImports:
    def __init__(self, torch: Any) -> None:
        self._patch = patches.Patch(torch, "__getattr__")

    def hold_back(self) -> None:
        self._patch.apply(self._missing_attribute)

    def allow(self) -> None:
        self._patch.undo()

    def _missing_attribute(self, name: str) -> Any:
        """No stack loses anything, since none has compiled code until that module is imported."""
        if name == "_inductor" and sys._getframe(1).f_globals.get("__name__") == _READER:
            raise AttributeError(name)
        return self._patch.original(name)
