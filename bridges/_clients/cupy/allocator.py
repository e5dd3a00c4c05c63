"""The function that CuPy calls for every array."""

from __future__ import annotations

from typing import Any

import cupy

from bridges._clients.cupy import hooks
from bridges._engine.blocks import own
from bridges._interop.cupy_memory import SharedMemory
from bridges._policy.allocator import Allocators


class CupyAllocator:
    def __init__(self, allocators: Allocators) -> None:
        self._allocators = allocators
        self._memory_class = SharedMemory
        self._pointer_class = cupy.cuda.MemoryPointer
        self._hooks = hooks.entered

    def allocate(self, nbytes: int) -> Any:
        if self._hooks:
            return hooks.allocate(self.allocate_unseen, nbytes)
        return self._allocate(nbytes)

    def allocate_unseen(self, nbytes: int) -> Any:
        """Compiled code cannot pass `_allocate` itself as a value."""
        return self._allocate(nbytes)

    def _allocate(self, nbytes: int) -> Any:
        block = self._allocators.here().take(nbytes, "cupy")
        memory = self._memory_class(block.ptr, nbytes, own(block), block._engine.device)
        return self._pointer_class(memory, 0)
