"""Sources that cut blocks from larger slabs, as CuPy's pool and PyTorch's allocator do.

A slab can go back to the card only when all of it is idle. So a block is not cut from a large slab
that it would mostly waste.
"""

from __future__ import annotations

from bridges._cuda import memory
from bridges._pool.source import Region, Source
from bridges._pool.streams import streams_of

SHARED = 0
_TINY = 64 << 10  # Smaller blocks always have a list of our own, so holding them pins no slab.
_MOST_WASTE = 32  # No block wastes more than this share of the card.


class SlabSource(Source):
    """A subclass says how to take from a free list, how to give back, and how to trim.

    Each list is named by a stream. The `SHARED` one is the default stream's, which the library
    itself uses. The others are named by streams of ours that run nothing. They serve the blocks
    that would pin a slab, and those that must be ready on every stream while the default is busy.
    """

    def __init__(self, device: int, name: str) -> None:
        super().__init__(device, name, granularity=512)
        self.is_quiet = True
        # An expandable source unmaps idle memory after a wait for its list's stream alone.
        self.is_expandable = False
        self.usual_slab = 0  # The library takes this much for a smaller request too.
        self._streams = streams_of[device]
        self._own_lists: dict[tuple[int, bool], int] = {}
        self._slabs: dict[int, int] = {}  # The size of each slab that we have had a block from.
        # The size and the list of each large slab to which we have given a large block back.
        self._idle: dict[int, tuple[int, int]] = {}
        self._origins: dict[int, tuple[int, int]] = {}  # The slab and the list of each such block.

    def take_from(self, nbytes: int, free_list: int) -> Region:
        raise NotImplementedError

    def give_back(self, region: Region) -> None:
        """Like `give`."""

    def free_idle_slabs(self) -> None:
        raise NotImplementedError

    def take(self, nbytes: int, on_legacy: bool) -> Region:
        key, is_safe = self._key_of_own_list(nbytes, on_legacy), self.terms.stream_safe
        may_share = self.may_share(on_legacy) if nbytes >= _TINY or not is_safe else False
        if may_share and not (is_safe and self._has_idle_slab(nbytes, self._own_lists.get(key))):
            region = self._take_shared(nbytes, on_legacy, is_safe)
            if region is not None:
                return region
        if key not in self._own_lists:
            self._own_lists[key] = self._streams.gpu.new_stream().handle
        try:
            region = self._cut(nbytes, self._own_lists[key])
        except MemoryError:  # With no other room, we cut from any slab.
            region = self._take_shared(nbytes, on_legacy, False) if may_share else None
            if region is None:
                raise
            return region
        region.early, region.apart = on_legacy and not self.is_expandable, nbytes < _TINY
        return region

    def give(self, region: Region, on_legacy: bool) -> None:
        self.give_back(region)
        start, free_list = self._origins.pop(region.ptr, (0, 0))
        if start:
            self._idle[start] = region.slab_bytes, free_list

    def trim(self) -> None:
        self.free_idle_slabs()
        for start, size in list(self._slabs.items()):
            self._is_still_there(start, size)

    def has_room(self, nbytes: int, on_legacy: bool) -> bool:
        return self.surely_has_room(nbytes, on_legacy)

    def surely_has_room(self, nbytes: int, on_legacy: bool) -> bool:
        own = self._own_lists.get(self._key_of_own_list(nbytes, on_legacy))
        if self.is_expandable or self._has_idle_slab(nbytes, own):
            return True
        return self.may_share(on_legacy) and self._has_idle_slab(nbytes, SHARED)

    def _has_idle_slab(self, nbytes: int, free_list: int | None) -> bool:
        """This may be wrong where the library has since put blocks of its own in that slab."""
        for start, (size, its_list) in list(self._idle.items()):
            if its_list == free_list and size >= nbytes and not self.would_pin(size, nbytes):
                if self._is_still_there(start, size):
                    return True
        return False

    def largest_idle_slab(self) -> int:
        idle = [(size, start) for start, (size, _) in list(self._idle.items())]
        for size, start in sorted(idle, reverse=True):
            if self._is_still_there(start, size):
                return size
        return 0

    def _is_still_there(self, start: int, size: int) -> bool:
        """The library frees slabs by itself too."""
        if memory.slab_around(start) == (start, size):
            return True
        self._slabs.pop(start, None)
        self._idle.pop(start, None)
        return False

    def would_pin(self, slab_bytes: int, nbytes: int) -> bool:
        most_waste = min(nbytes, self._streams.gpu.total_bytes // _MOST_WASTE)
        is_large = slab_bytes >= self.terms.large_bytes and slab_bytes > self.usual_slab
        return is_large and slab_bytes - nbytes > most_waste

    def may_share(self, on_legacy: bool) -> bool:
        return on_legacy or self._streams.is_legacy_idle()

    def _key_of_own_list(self, nbytes: int, on_legacy: bool) -> tuple[int, bool]:
        """No block pins a slab in these, since the large ones in a list are of about one size."""
        is_large = 2 * nbytes >= self.terms.large_bytes
        return nbytes.bit_length() if is_large else int(nbytes >= _TINY), on_legacy

    def _take_shared(self, nbytes: int, on_legacy: bool, spares_slabs: bool) -> Region | None:
        region = self._cut(nbytes, SHARED)
        try:
            # Another thread may have freed this very memory since we last asked.
            if self.may_share(on_legacy) and not (spares_slabs and self._should_spare(region)):
                region.early = True
                return region
        except BaseException:
            self.give(region, True)
            raise
        self.give(region, True)
        region.handle = None
        return None

    def _should_spare(self, region: Region) -> bool:
        if self.is_expandable or not self.would_pin(region.slab_bytes, region.size):
            return False
        # On a full card the library frees its idle slabs as it grows, and so waits for the device.
        return self._streams.gpu.free_bytes() >= region.size or self._streams.become_idle(False)

    def _cut(self, nbytes: int, free_list: int) -> Region:
        region = self.take_from(nbytes, free_list)
        try:
            start, region.slab_bytes = memory.slab_around(region.ptr) or (region.ptr, region.size)
            region.is_in_new_slab = self._slabs.get(start) != region.slab_bytes
            self._slabs[start] = region.slab_bytes
            if region.slab_bytes >= self.terms.large_bytes:
                self._idle.pop(start, None)
                self._origins[region.ptr] = start, free_list
        except BaseException:
            self.give(region, True)
            raise
        return region
