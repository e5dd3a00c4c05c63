"""Taking regions from a device's sources, within the limit."""

from __future__ import annotations

import time
from collections.abc import Callable

from bridges._base.sizes import total
from bridges._cuda import graphs, memory
from bridges._cuda.streams import LEGACY
from bridges._pool.budget import Budget
from bridges._pool.fences import KnownStream
from bridges._pool.held import Held
from bridges._pool.source import FLAG_BYTES, Region, Source, Terms, Unavailable, Usage

_STANDBY_RESTS_AFTER = 1.0  # Seconds.


class Supply:
    """The device's lock guards this, and the device must be `working()`.

    New regions come from `source`, or from the standby while `source` is unavailable. Earlier
    sources are remembered until all their memory has gone back. `usage` may also be called without
    the lock, for a figure that need not agree with others.
    """

    def __init__(self, held: Held, source: Source, open_standby: Callable[[], Source]) -> None:
        self._held = held
        self.source = source
        self.standby: Source | None = None
        self._open_standby = open_standby
        self._standby_used_at = 0.0
        self._earlier: tuple[Source, ...] = ()
        self.terms = Terms()
        self.limit: int | None = None
        self.budget: Budget | None = None
        # If this is set, new blocks come from it, and it calls `take` for their memory.
        self.wrapper: Source | None = None
        # These two tell a high mark that native users set from one that our own blocks did.
        self._most_taken = self._most_used_before = 0
        self.restart_peak()
        self.used_at_first = source.usage().used or 0  # By arrays that are older than the pool.

    def sources(self) -> tuple[Source, ...]:
        return (self.source, *self.others())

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

    def move_to(self, source: Source | None, is_leaving_home: bool) -> None:
        """Draw on `source`, or with None on the standby. That is always the pool's plain source."""
        if source is None:
            source, self.standby = self._standby(), None
        (self._stand_by if is_leaving_home else self._retire)(self.source)
        self._begin(source)

    def rounded(self, nbytes: int) -> int:
        """The size of the smallest region that may serve a request."""
        return nbytes + (-nbytes & (self.source.granularity - 1))

    def take(self, nbytes: int, home: KnownStream | None) -> Region:
        """Unless the region's source is quiet, the caller must then call `finish_taking`."""
        limit, legacy, before = self.limit, self._held.streams.legacy, None
        if limit is not None and (self.others() or not self.source.surely_fits(nbytes, limit)):
            before = self.usage()
            if self.used(before) + nbytes > limit:
                raise MemoryError
        budget, left = self.budget, 0
        if budget is not None:
            left = budget.left()
            if nbytes > max(0, left) + self.usage().idle_bytes():
                raise MemoryError
        try:
            on_legacy = _may_use_legacy(self.source, home is legacy)
            region = self.source.take(nbytes, on_legacy)
        except Unavailable:
            self._standby_used_at = time.monotonic()
            on_legacy = _may_use_legacy(self._standby(), home is legacy)
            # Ready regions are looked for by the sizes that `source` would have given.
            region = self._standby().take(self.rounded(nbytes), on_legacy)
        on_legacy = on_legacy and region.early
        try:
            self._most_taken = max(self._most_taken, self.source.taken_bytes + region.size)
            if not region.source.located:
                _locate(region)
            if on_legacy:
                region.last_owner = legacy.next_fence()
                # A kernel on another stream may be about to wait for this fence, in order to set a
                # flag. It must not come after a kernel that is about to wait for that flag.
                if nbytes <= FLAG_BYTES:
                    region.last_owner.record()
            if limit is not None and before is not None:
                self._check_limit(limit, max(limit, before.reserved or 0))
            if budget is not None:
                self._check_budget(budget, left)
        except BaseException:
            self._held.give_unused(region, on_legacy)
            raise
        self._held.note_taken(region)
        return region

    def finish_taking(self, region: Region, home: KnownStream | None) -> None:
        """The source may have made our own stream wait for a native free. This needs no lock."""
        gpu = self._held.streams.gpu
        if region.last_owner is None and gpu.is_busy(gpu.stream.handle):
            if home is None or region.source.host_visible or graphs.is_capturing(home.handle):
                gpu.synchronize(gpu.stream.handle)
            else:
                gpu.link(gpu.stream.handle, home.handle)
                region.last_owner = self._held.streams.fence_after_use(home)

    def has_room(self, nbytes: int) -> bool:
        try:
            self._held.give_unused(self.take(nbytes, None), False)
        except MemoryError:
            return False
        return True

    def trim(self, spares_others_cache: bool = False) -> None:
        if self.wrapper is not None:
            self.wrapper.trim()
        if not (spares_others_cache and self._has_only_others_cache()):
            self.source.trim()
        if self.standby is not None:
            self.standby.trim()
        self.trim_others()

    def share_out(self) -> None:
        if self.budget is not None:
            self.budget.share_out()

    def free_bytes(self) -> int:
        """What the sources could yet take from the card. This needs no lock."""
        free, budget = self._held.streams.gpu.free_bytes(), self.budget
        return free if budget is None else max(0, min(free, budget.left()))

    def trim_others(self) -> None:
        """Trim the sources that are not supplying new blocks."""
        for source in self.others():
            if not self._is_supplying(source) and source.usage().idle_bytes():
                source.trim()
        self._earlier = tuple([source for source in self._earlier if _is_in_use(source)])
        self.share_out()

    def idle_elsewhere(self) -> int:
        """The bytes that `trim_others` could give back. This needs no lock."""
        resting = [source for source in self.others() if not self._is_supplying(source)]
        return sum([source.usage().idle_bytes() for source in resting])

    def usage(self) -> Usage:
        first, others = self.source.usage(), self.others()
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
        return any([source.usage().used for source in self.others()])

    def taken_bytes(self) -> int:
        return sum([source.taken_bytes for source in self.sources()])

    def used(self, usage: Usage) -> int:
        return max(self.taken_bytes(), usage.used or 0)

    def bytes_in_use(self) -> int:
        used = sum([source.used_bytes() for source in self.sources()]) - self._held.nbytes()
        return used if self.wrapper is None else used - self.wrapper.usage().idle_bytes()

    def restart_peak(self) -> None:
        self.source.restart_peak()
        self._most_taken = self.source.taken_bytes
        self._most_used_before = self.source.usage().most_used or 0

    def native_peak(self, usage: Usage) -> int:
        """The source's high mark also counts held blocks, so it stands only if others set it."""
        most_used = usage.most_used or 0
        return most_used if most_used > max(self._most_taken, self._most_used_before) else 0

    def others(self) -> tuple[Source, ...]:
        return self._earlier if self.standby is None else (self.standby, *self._earlier)

    def _begin(self, source: Source) -> None:
        self.source = source
        source.terms, source.reusable = self.terms, True
        self.restart_peak()

    def _retire(self, source: Source) -> None:
        source.reusable = False
        self._earlier = (*self._earlier, source)

    def _stand_by(self, source: Source) -> None:
        self.standby = source
        source.reusable = False

    def _terms_of_a_standby(self) -> Terms:
        """The limit is on all sources together, so only the first may keep to it by itself."""
        return self.terms._replace(limit=None, is_standby=True)

    def _standby(self) -> Source:
        if self.standby is None:
            self._stand_by(self._open_standby().follow(self._terms_of_a_standby()))
        assert self.standby is not None
        self.standby.reusable = True
        return self.standby

    def _has_only_others_cache(self) -> bool:
        """A source that is unavailable may have nothing idle but its own library's cache."""
        if not self.source.why_unavailable():
            return False
        usage = self.source.usage()
        return usage.idle_bytes() == usage.also_idle

    def _is_supplying(self, source: Source) -> bool:
        if source is not self.standby:
            return False
        was_just_used = time.monotonic() - self._standby_used_at < _STANDBY_RESTS_AFTER
        return was_just_used or bool(self.source.why_unavailable())

    def _check_limit(self, limit: int, most_reserved: int) -> None:
        """Raise MemoryError if the region just taken has carried the pool past its limit."""
        if (self.usage().reserved or 0) > most_reserved:
            self.trim()
        usage = self.usage()
        if self.used(usage) > limit or (usage.reserved or 0) > most_reserved:
            raise MemoryError

    def _check_budget(self, budget: Budget, left_before: int) -> None:
        """A source may have taken a slab that is larger than the request."""
        if budget.left() < min(0, left_before):
            self.trim()
            if budget.left() < min(0, left_before):
                raise MemoryError


def _is_in_use(source: Source) -> bool:
    return bool(source.taken_bytes or source.usage().used)


def _may_use_legacy(source: Source, is_home: bool) -> bool:
    """Work on the default stream breaks the capture of any blocking stream."""
    if not is_home or source.host_visible:
        return False
    return source.is_quiet or not graphs.is_capturing(LEGACY)


def _locate(region: Region) -> None:
    where = memory.locate(region.ptr)
    region.source.host_visible = where is None or where.host_visible
    region.source.located = True
