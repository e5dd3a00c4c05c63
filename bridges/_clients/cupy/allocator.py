"""The function that CuPy calls for every array."""

from __future__ import annotations

from typing import Any

import cupy

from bridges._engine.blocks import own
from bridges._interop.cupy_memory import SharedMemory
from bridges._policy.allocator import Allocators


class CupyAllocator:
    def __init__(self, allocators: Allocators) -> None:
        self._allocators = allocators
        self._memory_class = SharedMemory
        self._pointer_class = cupy.cuda.MemoryPointer

    def allocate(self, nbytes: int) -> Any:
        block = self._allocators.here().take(nbytes, "cupy")
        memory = self._memory_class(block.ptr, nbytes, own(block), block._engine.device)
        return self._pointer_class(memory, 0)
