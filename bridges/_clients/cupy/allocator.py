"""The function that CuPy calls for every array."""

from __future__ import annotations

from typing import Any

import cupy

from bridges._engine.blocks import own
from bridges._policy.allocator import Allocators


class SharedMemory(cupy.cuda.UnownedMemory):
    """A block of ours, as CuPy sees it. Its `_owner` frees the block."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        # Over managed memory, CuPy's own pool gives its memory objects `prefetch` and `advise`.
        block = self._owner.block
        return getattr(getattr(block._region and block._region.handle, "mem", block), name)


class CupyAllocator:
    def __init__(self, allocators: Allocators) -> None:
        self._allocators = allocators
        self._memory_class = SharedMemory
        self._pointer_class = cupy.cuda.MemoryPointer

    def allocate(self, nbytes: int) -> Any:
        block = self._allocators.here().take(nbytes, "cupy")
        memory = self._memory_class(block.ptr, nbytes, own(block), block._engine.device)
        return self._pointer_class(memory, 0)
