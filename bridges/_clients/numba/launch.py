"""A short cut for device arrays that are passed to numba-cuda's kernels.

For each array, a launch runs four imports and a chain of type tests, and ends at a view that the
array has ready. That takes longer than making the array, so we go straight to the view.
"""

from __future__ import annotations

from typing import Any

from bridges._clients.numba.packages import NumbaPackage
from bridges._clients.patches import Patch


class ShortCut:
    def __init__(self, numba: NumbaPackage) -> None:
        hints: Any = numba.module("args")
        array_class = numba.module("cudadrv.devicearray").DeviceNDArray
        self._patch = Patch(hints.InOut, "to_device")
        theirs = self._patch.original

        def to_device(hint: Any, retr: list[Any], stream: Any = 0) -> Any:
            if type(hint.value) is array_class:
                return hint.value._strided_memory_view_shim
            return theirs(hint, retr, stream)

        self._to_device = to_device
        sample, write_backs = object.__new__(array_class), list[Any]()
        sample._strided_memory_view_shim = view = object()
        if hints.InOut(sample).to_device(write_backs) is not view or write_backs:
            raise TypeError("a launch no longer ends at the array's own view")

    def apply(self) -> None:
        self._patch.apply(self._to_device)

    def undo(self) -> None:
        self._patch.undo()
