"""A short cut for device arrays that are passed to numba-cuda's kernels.

For each array, a launch runs four imports and a chain of type tests, and ends at a view that the
array has ready. That takes longer than making the array, so we go straight to the view.
"""

from __future__ import annotations

import contextlib
from typing import Any

from bridges._clients.numba.flavour import NUMBA, Flavour


def shorten(numba: Flavour) -> None:
    if numba.name != NUMBA:  # its successor launches natively
        return
    hints: Any = numba.module("args")
    if _is_patched(hints.InOut):
        return
    array_class, theirs = numba.module("cudadrv.devicearray").DeviceNDArray, hints.Out.to_device

    def to_device(hint: Any, retr: list[Any], stream: Any = 0) -> Any:
        if type(hint.value) is array_class:
            return hint.value._strided_memory_view_shim
        return theirs(hint, retr, stream)

    # As this leans on a private attribute, it is used only if Numba's own way ends there too.
    sample, write_backs = object.__new__(array_class), list[Any]()
    sample._strided_memory_view_shim = view = object()
    with contextlib.suppress(AttributeError, TypeError):
        if hints.InOut(sample).to_device(write_backs) is view and not write_backs:
            hints.InOut.to_device = to_device


def restore(numba: Flavour) -> None:
    hint_class = numba.module("args").InOut
    if _is_patched(hint_class):
        del hint_class.to_device


def _is_patched(hint_class: Any) -> bool:
    return getattr(hint_class.to_device, "__module__", "") == __name__
