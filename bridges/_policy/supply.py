"""Taking regions from a device's sources, within the limit."""

from __future__ import annotations

import time
from collections.abc import Callable

from bridges._cuda.context import gpus
from bridges._cuda.streams import Stream
from bridges._engine.engine import Engine
from bridges._engine.source import Region, Source, Terms, Unavailable, Usage
from bridges._sizes import total

_STANDBY_RESTS_AFTER = 1.0  # Seconds.


class Supply:
    """The engine's lock guards this, and the device's context must be current.

    New regions come from `source`, or from the standby while `source` is unavailable. Earlier
    sources are remembered until all their memory has gone back. `usage` may also be called without
    the lock, for a figure that need not agree with others.
    """

    def __init__(
        self, engine: Engine, source: Source, open_standby: Callable[[], Source] | None
    ) -> None:
        self._engine = engine
        self._card_bytes = gpus[engine.device].total_bytes
        self.source = source
        self.standby: Source | None = None
        self._open_standby = open_standby
        self._standby_used_at = 0.0
        self._earlier: tuple[Source, ...] = ()
        self.terms = Terms()
        self.limit: int | None = None
        self.trims = 0  # How often the sources have been trimmed.
        engine.granularity = source.granularity
        # These two tell a high mark that native users set from one that our own blocks did.
        self._most_taken = self._most_used_before = 0
        self.restart_peak()

    def sources(self) -> tuple[Source, ...]:
        return (self.source, *self._others())

    def present(self) -> Source:
        """The source that would serve a request now."""
        return self._standby() if self.source.why_unavailable() else self.source

    def follow(self, terms: Terms) -> bool:
        """Pass the pool's terms on. Returns whether the source has made way for a successor."""
        self.terms, self.limit = terms, terms.limit
        successor = self.source.follow(terms)
        is_replaced = successor is not self.source
        if is_replaced:
            self._retire(self.source)
            self._begin(successor)
        if self.standby is not None:
            successor = self.standby.follow(self._terms_of_a_standby())
            if successor is not self.standby:
                self._retire(self.standby)
                self._stand_by(successor)
        for source in self._earlier:
            source.terms = terms._replace(limit=None)
        return is_replaced

    def move_to(self, source: Source) -> None:
        """Draw on `source`, with the present one standing by."""
        self._stand_by(self.source)
        self._begin(source)

    def move_back(self) -> None:
        """Draw on the standby, for good."""
        source, self.standby = self._standby(), None
        self._retire(self.source)
        self._begin(source)
        self._open_standby = None

    def take(self, nbytes: int, stream: Stream) -> Region:
        limit = self.limit
        before = None if limit is None else self.usage()
        if limit is not None and before is not None and self.used(before) + nbytes > limit:
            raise MemoryError
        try:
            region = self.source.take(nbytes, stream)
        except Unavailable:
            self._standby_used_at = time.monotonic()
            # The engine looks for ready regions by the sizes that `source` would have given.
            region = self._standby().take(self._engine.smallest_for(nbytes), stream)
        self._most_taken = max(self._most_taken, self.source.taken_bytes + region.size)
        if limit is not None and before is not None:
            try:
                self._check_limit(limit, max(limit, before.reserved or 0))
            except BaseException:
                self._engine.give_unused(region)
                raise
        return region

    def trim(self) -> None:
        self.trims += 1
        self.source.trim()
        if self.standby is not None:
            self.standby.trim()
        self.trim_others()

    def trim_others(self) -> None:
        """Trim the sources that are not supplying new blocks."""
        for source in self._others():
            if not self._is_supplying(source) and source.usage().idle_bytes():
                source.trim()
        self._earlier = tuple([source for source in self._earlier if _is_in_use(source)])

    def usage(self) -> Usage:
        first, others = self.source.usage(), self._others()
        if not others:
            return first
        usages = [first, *[source.usage() for source in others]]
        return first._replace(
            reserved=total([usage.reserved for usage in usages]),
            used=total([usage.used for usage in usages]),
            also_idle=sum([usage.also_idle for usage in usages]),
            activity=tuple([usage.activity for usage in usages]),
        )

    def has_memory_elsewhere(self) -> bool:
        return any([source.usage().used for source in self._others()])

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

    def _others(self) -> tuple[Source, ...]:
        return self._earlier if self.standby is None else (self.standby, *self._earlier)

    def _begin(self, source: Source) -> None:
        self.source = source
        source.terms, source.reusable, source.after_give = self.terms, True, None
        self._engine.granularity = source.granularity
        self.restart_peak()

    def _retire(self, source: Source) -> None:
        source.reusable, source.after_give = False, self._trim_if_worthwhile
        self._earlier = (*self._earlier, source)

    def _stand_by(self, source: Source) -> None:
        self.standby = source
        source.reusable, source.after_give = False, self._trim_if_worthwhile

    def _terms_of_a_standby(self) -> Terms:
        """The limit is on all sources together, so only the first may keep to it by itself."""
        return self.terms._replace(limit=None, is_standby=True)

    def _standby(self) -> Source:
        if self.standby is None:
            assert self._open_standby is not None
            self._stand_by(self._open_standby().follow(self._terms_of_a_standby()))
        assert self.standby is not None
        self.standby.reusable = True
        return self.standby

    def _is_supplying(self, source: Source) -> bool:
        if source is not self.standby:
            return False
        was_just_used = time.monotonic() - self._standby_used_at < _STANDBY_RESTS_AFTER
        return was_just_used or bool(self.source.why_unavailable())

    def _trim_if_worthwhile(self, source: Source) -> None:
        """`source`, which no longer supplies new blocks, has just been given a region.

        What is idle there is of no use to anyone. It goes back to the card if that will not wait
        for the GPU, or if it is so much that another library would run out without it.
        """
        if self._is_supplying(source) or not (source.caches and self.terms.stream_safe):
            return
        source.reusable = False
        idle = source.usage().idle_bytes()
        if idle >= self.terms.large_bytes:
            if idle >= self._card_bytes // 8 or gpus[source.device].is_idle():
                source.trim()

    def _check_limit(self, limit: int, most_reserved: int) -> None:
        """Raise MemoryError if the region just taken has carried the pool past its limit."""
        if (self.usage().reserved or 0) > most_reserved:
            self.trim()
        usage = self.usage()
        if self.used(usage) > limit or (usage.reserved or 0) > most_reserved:
            raise MemoryError


def _is_in_use(source: Source) -> bool:
    return bool(source.taken_bytes or source.usage().used)
