"""MemoryPointer subclasses that cost one store to make.

Numba's constructor builds a CUdeviceptr and a `weakref.finalize`, which together take several times
as long as an allocation. These finalize in `__del__` and work the rest out when asked. Neither has
a foreign `owner`, so every view keeps the pointer itself alive.
"""

from __future__ import annotations

import ctypes
from typing import Any

from bridges._core.block import Block


def pointer_classes(driver: Any, gpus: Any) -> tuple[Any, Any]:
    class LazyPointer(driver.MemoryPointer):
        refct = 1
        _owner = None
        __init__ = object.__init__

        @property
        def context(self) -> Any:
            return gpus[self._device].get_primary_context()

        @property
        def device_pointer(self) -> Any:
            return driver.binding.CUdeviceptr(self._ptr)

        handle = device_pointer

        @property
        def device_ctypes_pointer(self) -> ctypes.c_size_t:
            return ctypes.c_size_t(self._ptr)

        @property
        def device_pointer_value(self) -> int | None:
            return self._ptr or None

        @property
        def _cuda_memsize_(self) -> int:
            return int(self.size)

        def own(self) -> Any:
            return driver.OwnedPointer(self)  # Numba's would not keep us alive

    class PooledPointer(LazyPointer):
        __slots__ = ("_block",)
        _block: Block
        _ptr = property(lambda self: self._block.ptr)
        _device = property(lambda self: self._block.device)
        size = property(lambda self: self._block.nbytes)
        is_managed = property(
            lambda self: self._block.ptr != 0
        )  # Numba's word for "has a finalizer"

        def free(self) -> None:
            if self._block.ptr and self._block._chunk is None:
                raise RuntimeError("Freeing dead memory")
            self._block.release()

        def __del__(self) -> None:
            try:  # noqa: SIM105
                self._block._drop()
            except AttributeError:  # interrupted before it got a block
                pass

    class BorrowedPointer(LazyPointer):
        """Someone else's memory, which `_keeps` keeps alive."""

        __slots__ = ("_device", "_keeps", "_ptr", "size")
        is_managed = False

    return PooledPointer, BorrowedPointer
