"""Taking regions from a device's sources, within the limit."""

from __future__ import annotations

from bridges._cuda.streams import Stream
from bridges._engine.engine import Engine
from bridges._engine.source import Region, Source, Usage
from bridges._sizes import total


class Supply:
    """The engine's lock guards this, and the device's context must be current.

    `usage` may also be called without the lock, for a figure that need not agree with others.
    """

    def __init__(self, engine: Engine, source: Source) -> None:
        self._engine = engine
        self.source = source
        self._earlier: tuple[Source, ...] = ()  # These were replaced, and may still have memory.
        self.limit: int | None = None
        # These two tell a high mark that native users set from one that our own blocks did.
        self._most_taken = self._most_used_before = 0
        engine.granularity = source.granularity
        self.restart_peak()

    def sources(self) -> tuple[Source, ...]:
        return (self.source, *self._earlier)

    def change_source(self, source: Source) -> None:
        self.source.reusable = False
        self._earlier = (*self._earlier, self.source)
        self.source = source
        self._engine.granularity = source.granularity
        self.restart_peak()

    def take(self, nbytes: int, stream: Stream) -> Region:
        limit = self.limit
        before = None if limit is None else self.usage()
        if limit is not None and before is not None and self.used(before) + nbytes > limit:
            raise MemoryError
        region = self.source.take(nbytes, stream)
        self._most_taken = max(self._most_taken, self.source.taken_bytes + region.size)
        if limit is not None and before is not None:
            try:
                self._check_limit(limit, max(limit, before.reserved or 0))
            except BaseException:
                self._engine.give_unused(region)
                raise
        return region

    def trim(self) -> None:
        self.source.trim()
        self.trim_earlier()

    def trim_earlier(self) -> None:
        for source in self._earlier:
            source.trim()
        self._earlier = tuple([source for source in self._earlier if _is_in_use(source)])

    def usage(self) -> Usage:
        present = self.source.usage()
        if not self._earlier:
            return present
        usages = [present, *[source.usage() for source in self._earlier]]
        reserved, used = total([u.reserved for u in usages]), total([u.used for u in usages])
        return Usage(reserved, used, present.most_used, present.limit)

    def has_earlier_memory(self) -> bool:
        return any([source.usage().used for source in self._earlier])

    def taken_bytes(self) -> int:
        return sum([source.taken_bytes for source in self.sources()])

    def used(self, usage: Usage) -> int:
        return max(self.taken_bytes(), usage.used or 0)

    def held(self) -> list[Region]:
        """The held regions of these sources. The engine also holds borrowed ones."""
        return [region for region in self._engine.held.regions() if region.ptr]

    def bytes_in_use(self) -> int:
        return self.used(self.usage()) - sum([region.size for region in self.held()])

    def restart_peak(self) -> None:
        self.source.restart_peak()
        self._most_taken = self.source.taken_bytes
        self._most_used_before = self.source.usage().most_used or 0

    def native_peak(self, usage: Usage) -> int:
        """The source's high mark also counts held blocks, so it stands only if others set it."""
        most_used = usage.most_used or 0
        return most_used if most_used > max(self._most_taken, self._most_used_before) else 0

    def _check_limit(self, limit: int, most_reserved: int) -> None:
        """Raise MemoryError if the region just taken has carried the pool past its limit."""
        if (self.usage().reserved or 0) > most_reserved:
            self.trim()
        usage = self.usage()
        if self.used(usage) > limit or (usage.reserved or 0) > most_reserved:
            raise MemoryError


def _is_in_use(source: Source) -> bool:
    return bool(source.taken_bytes or source.usage().used)
