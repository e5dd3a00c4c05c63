"""The function that CuPy calls for every array."""

from __future__ import annotations

from typing import Any

import cupy

from bridges._arrays.cupy_memory import SharedMemory
from bridges._libraries.cupy import hooks
from bridges._libraries.cupy.streams import is_owner
from bridges._pool.allocate import allocate
from bridges._pool.block import own
from bridges._pool.state import PoolState


class CupyAllocator:
    def __init__(self, pool: PoolState) -> None:
        self._pool = pool
        self._current_stream = cupy.cuda.get_current_stream
        self._null_stream = cupy.cuda.Stream.null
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
        pool = self._pool.here()
        streams, current = pool.streams, self._current_stream(pool.device)
        is_on_legacy = current is self._null_stream and not streams.current
        home = streams.legacy if is_on_legacy else streams.follow(current, current.ptr, is_owner)
        block = allocate(pool, nbytes, "cupy", home)
        memory = self._memory_class(block.ptr, nbytes, own(block), pool.device)
        return self._pointer_class(memory, 0)
