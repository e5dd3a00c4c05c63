"""A block is one allocation, and an owner frees it."""

from __future__ import annotations

from typing import Any, Protocol

from bridges._pool.source import Region


class Observer(Protocol):
    """Is told of every block, outside the device's lock. `freed` must never wait for a lock."""

    def taken(self, block: Block) -> None: ...
    def freed(self, block: Block) -> None: ...


observers: list[Observer] = []


class Block:
    """One allocation: `nbytes` at address `ptr` on `device`, made for `library`."""

    # The pool fills these in directly, because a call of `__init__` would slow every allocation.
    # Only the first three are public, so the others have an underscore even for our own use.
    __slots__ = (
        "_freed_by",
        "_line",
        "_listed",
        "_pool",
        "_region",
        "_serial",
        "library",
        "nbytes",
        "ptr",
    )
    ptr: int
    nbytes: int
    library: str
    _pool: Any  # The `DevicePool` that it is from.
    _region: Region | None  # None once it is freed, and for a block that has no memory of ours.
    _listed: bool  # Whether it was ever put in `allocations`.
    _freed_by: int  # The thread, where that matters.
    _serial: int  # 0 until a snapshot has seen the block.
    _line: str | None  # Where it was allocated, if that was tracked.

    @property
    def device(self) -> int:
        return int(self._pool.device)

    def release(self) -> None:
        """Free the block. It is not reused until the GPU is done with it.

        Safe to repeat, and from any thread. It never raises and never waits for a lock.
        """
        self._drop()

    def _drop(self) -> None:
        """What finalizers call. It stays silent even where a subclass's `release` does not."""
        if self._region is not None:
            self._pool.free(self)

    def __repr__(self) -> str:
        return f"<Block of {self.nbytes:,} bytes at {self.ptr:#x} for {self.library}>"


class Owner:
    """Frees `block` when it is collected. A library's array keeps one of these, as do its views."""

    __slots__ = ("block",)
    block: Block | None

    def __del__(self) -> None:
        try:
            block = self.block
        except AttributeError:  # It was interrupted before it got its block.
            return
        if block is not None:
            block._drop()


def own(block: Block) -> Owner:
    owner = Owner.__new__(Owner)
    owner.block = block
    return owner
