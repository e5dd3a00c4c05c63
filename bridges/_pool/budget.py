"""`process_limit`: one cap on the pool, PyTorch and JAX together."""

from __future__ import annotations

from collections.abc import Callable

from bridges._pool.library import registry
from bridges._pool.source import Source


class Budget:
    """The cap on one device, which must be `working()`.

    The pool asks `left` before it grows. PyTorch asks nobody, so it is told its share whenever the
    others' memory has changed.
    """

    def __init__(self, device: int, nbytes: int, sources: Callable[[], tuple[Source, ...]]) -> None:
        self.device, self.nbytes, self.sources = device, nbytes, sources

    def by_store(self) -> dict[object, int]:
        """What is reserved in each store. A source and a library may speak of the same one."""
        found: dict[object, int] = {}
        for library in tuple(registry.values()):
            found |= library.reserved(self.device)
        for source in self.sources():
            usage, store = source.usage(), source.store()
            nbytes = usage.reserved or usage.used or source.taken_bytes
            found[store] = max(found.get(store, 0), nbytes)
        return found

    def left(self) -> int:
        """This is below zero if the process is past its cap, as JAX can take it."""
        return self.nbytes - sum(self.by_store().values())

    def share_out(self) -> None:
        for library in tuple(registry.values()):
            library.keep_within(self)
