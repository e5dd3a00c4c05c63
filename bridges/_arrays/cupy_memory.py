"""The class by which a CuPy array is known to lie in a block of ours. This imports CuPy."""

from __future__ import annotations

from typing import Any

import cupy


class SharedMemory(cupy.cuda.UnownedMemory):
    """A block of ours, as CuPy sees it. Its `_owner` frees the block."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        # Over managed memory, CuPy's own pool gives its memory objects `prefetch` and `advise`.
        block = self._owner.block
        return getattr(getattr(block._region and block._region.handle, "mem", block), name)
