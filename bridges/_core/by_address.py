"""For the libraries that tell us of a free by its address alone."""

from __future__ import annotations

from bridges._core.block import Block


class ByAddress:
    """After a reset of the device, a dead buffer and a live one can have the same address.

    Their frees look alike, so the block is released by the last of them.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, Block] = {}
        self._dead: dict[int, int] = {}

    def add(self, block: Block) -> None:
        if block.ptr in self._blocks and block.ptr:
            self._dead[block.ptr] = self._dead.get(block.ptr, 0) + 1
        self._blocks[block.ptr] = block

    def drop(self, ptr: int) -> None:
        if self._dead.get(ptr):
            self._dead[ptr] -= 1
        elif block := self._blocks.pop(ptr, None):
            block._drop()
