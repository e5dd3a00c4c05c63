"""Live blocks, and the one sequence by which every block is freed."""

from __future__ import annotations

import sys
from typing import Any, Protocol

from bridges._cuda import captures
from bridges._cuda.captures import Period
from bridges._engine.index import RegionIndex
from bridges._engine.source import Region
from bridges._guarded import Guarded
from bridges._interrupts import absorb


class Observer(Protocol):
    """Is told of every block, outside the engine's lock. `freed` must never wait for a lock."""

    def taken(self, block: Block) -> None: ...
    def freed(self, block: Block) -> None: ...


observers: list[Observer] = []
# Compiled code reaches these two without looking a name up.
_observers, _timeline = observers, captures.timeline


class Block:
    """One allocation: `nbytes` at address `ptr` on `device`, made for `library`."""

    # The engine fills these in directly, because a call of `__init__` would slow every allocation.
    # Only the first three are public, so the others have an underscore even for our own use.
    __slots__ = (
        "_died",
        "_engine",
        "_line",
        "_listed",
        "_region",
        "_serial",
        "library",
        "nbytes",
        "ptr",
    )
    ptr: int
    nbytes: int
    library: str
    _engine: LiveBlocks
    _region: Region | None  # None once it is freed, and for a block that has no memory of ours.
    _listed: bool  # Whether it was ever put in `allocations`.
    _died: Period
    _serial: int  # 0 until a snapshot has seen the block.
    _line: str | None  # Where it was allocated, if that was tracked.

    @property
    def device(self) -> int:
        return self._engine.device

    def release(self) -> None:
        """Free the block. It is not reused until the GPU is done with it.

        Safe to repeat, and from any thread. It never raises and never waits for a lock.
        """
        self._drop()

    def _drop(self) -> None:
        """What finalizers call. It stays silent even where a subclass's `release` does not."""
        if self._region is not None:
            self._engine.free(self)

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


class LiveBlocks(Guarded):
    """The half of an engine that lists live blocks. `Engine` adds what becomes of freed ones."""

    def __init__(self, device: int, allocations: dict[int, Block], pool: Any) -> None:
        Guarded.__init__(self)
        self.device = device
        self.pool = pool  # It is never called. It is kept alive for as long as any block is.
        self.frozen = False  # CUDA is gone, so nothing more is fenced or given back.
        self._is_exiting = sys.is_finalizing
        # The lock guards the rest. A pool's engines share one `allocations`, but no key in it.
        self.allocations = allocations
        self.index = RegionIndex()
        self.live_bytes = 0
        self.peak_bytes = 0
        self.blocks_made = 0

    def free(self, block: Block) -> None:
        """Every free comes through here, whether of pool, pinned or borrowed memory."""
        if self.frozen and self._is_exiting():
            return  # Python may already have cleared the globals that the rest would need.
        block._died = _timeline.period
        try:
            if block._died.captures:
                block._died = _timeline.now()
            if _observers and block.ptr:
                for observer in _observers.copy():
                    observer.freed(block)
        except BaseException as error:
            self.submit(block)
            absorb(error)
        else:
            self.submit(block)

    def unlisted(self, block: Block, ptr: int, nbytes: int, library: str) -> Block:
        """Fill in `block`, without listing it and without any memory of ours."""
        block._engine = self
        block._region = None
        block._listed = False
        block._serial = 0
        block._line = None
        block.ptr = ptr
        block.nbytes = nbytes
        block.library = library
        return block

    def blocks(self) -> list[Block]:
        return [block for block in list(self.allocations.values()) if block._engine is self]

    def _new_block(self, region: Region, nbytes: int, library: str) -> Block:
        block = self.unlisted(Block.__new__(Block), 0, nbytes, library)
        self._fill(block, region)
        return block

    def _fill(self, block: Block, region: Region) -> None:
        region.nbytes = block.nbytes
        region.born = _timeline.period
        block.ptr = region.ptr
        block._region = region

    def _list(self, block: Block) -> None:
        self.allocations[block.ptr] = block
        block._listed = True
        self.blocks_made += 1
        self.live_bytes += block.nbytes
        if self.live_bytes > self.peak_bytes:
            self.peak_bytes = self.live_bytes

    def _announce(self, block: Block) -> None:
        if not _observers:
            return
        try:
            for observer in _observers.copy():
                observer.taken(block)
        except BaseException:
            block._drop()
            raise

    def _apply(self, change: Any) -> None:
        """A change is a block that was freed, or a tuple of one block that is new."""
        if type(change) is tuple:
            block = change[0]
            self._add_region(block._region)
            self._list(block)
            return
        block = change
        region = block._region
        if region is None:  # Two threads freed it at once.
            return
        block._region = None
        if block._listed:
            del self.allocations[block.ptr]
            self.live_bytes -= block.nbytes
        elif block.ptr:  # An interrupt kept it from being listed, and a repair has dealt with it.
            return
        else:  # It is borrowed, or the source would not take it back.
            self._add_region(region)
        region.died = block._died
        self._hold(region)

    def _add_region(self, region: Region) -> None:
        self.index.add(region)

    def _hold(self, region: Region) -> None:
        raise NotImplementedError

    def _repair(self) -> None:
        self.live_bytes = 0
        for block in self.blocks():
            block._listed = True
            if block._region is None:
                del self.allocations[block.ptr]
            else:
                self.live_bytes += block.nbytes
        self.index.recount()
