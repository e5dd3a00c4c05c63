"""A chunk is memory taken from a pool; a block is one user's turn with it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from bridges._core.driver.graph import GraphLife
    from bridges._core.lane import Lane


class Chunk:
    __slots__ = ("graphs", "handle", "nbytes", "ptr", "reusable")

    def __init__(self, ptr: int, nbytes: int, handle: object, reusable: bool = True) -> None:
        self.ptr = ptr
        self.nbytes = nbytes
        self.handle: Any = handle
        self.reusable = reusable  # whether it may serve another block without visiting the pool
        self.graphs: tuple[GraphLife, ...] = ()  # those that may touch it

    def pin(self, graph: GraphLife) -> None:
        if graph not in self.graphs:
            self.graphs = (*(other for other in self.graphs if not other.over()), graph)


class Observer(Protocol):
    """Told of every block. `freed` runs in finalizers, so it must not raise or take a lock."""

    def taken(self, block: Block) -> None: ...
    def freed(self, block: Block, chunk: Chunk) -> None: ...


observers: list[Observer] = []


class Block:
    """One allocation: `nbytes` at address `ptr` on `device`, made for `library`."""

    # Pools fill these in directly: an __init__ call would be a tenth of an allocation's cost.
    __slots__ = ("_chunk", "_lane", "_line", "_serial", "library", "nbytes", "ptr")
    ptr: int
    nbytes: int
    library: str
    _lane: Lane
    _chunk: Chunk | None  # None once released
    _serial: int  # unset until a snapshot sees the block
    _line: str  # unset unless tracked

    @property
    def device(self) -> int:
        return self._lane.device

    def release(self) -> None:
        """Free the block. It is not reused until the GPU is done with it.

        Safe to repeat, and from any thread. It never raises and never waits for a lock.
        """
        chunk = self._chunk
        if chunk is None:
            return
        # This can run while Python exits and clears our globals, so it needs none.
        # There is no call from here to the append, so no thread, signal or collection gets between.
        self._chunk = None
        lane = self._lane
        holding = lane.holding
        del lane.allocations[chunk.ptr]
        lane.live_bytes -= self.nbytes
        holding.pending_bytes += chunk.nbytes
        holding.pending.append(chunk)
        if observers:
            for observer in observers.copy():
                observer.freed(self, chunk)
        if holding.pending_bytes >= holding.batch_bytes or len(holding.pending) >= holding.most:
            holding.advance()

    _drop = release  # what finalizers call; it stays silent where a subclass's release does not

    def __repr__(self) -> str:
        return f"<Block of {self.nbytes:,} bytes at {self.ptr:#x} for {self.library}>"
