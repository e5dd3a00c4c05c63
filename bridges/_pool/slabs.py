"""Sources that cut blocks from larger slabs, as CuPy's pool and PyTorch's allocator do.

A slab can go back to the card only when all of it is idle, and idle slabs cannot be joined. So we
never cut a small block from a huge slab, and we keep track of which slabs could serve a request.
"""

from __future__ import annotations

from bridges._cuda import memory
from bridges._pool.source import Region, Source
from bridges._pool.streams import streams_of

# A large slab serves only blocks of at least this share of it.
SMALLEST_SHARE = 8
_SMALLEST_SLAB = 20 << 20  # PyTorch takes this much for a request of a few MiB.
_TINY = 64 << 10  # A smaller block always has a list of our own, and so never splits a large slab.
SHARED = 0


class SlabSource(Source):
    """A subclass says how to take from a free list and give back. Each list has a stream.

    The `SHARED` list is the default stream's, which the library itself uses. The others are named
    by streams of ours that run nothing. Some of those have only finished memory, for a block that
    must be ready on every stream while the default one is busy. And each has only blocks of about
    one size, for a block that would be cut from too large a slab in the shared list.
    """

    def __init__(self, device: int, name: str, granularity: int) -> None:
        super().__init__(device, name, granularity)
        self.is_quiet = True
        # An expandable source unmaps idle memory after a wait for its list's stream alone.
        self.is_expandable = False
        self._streams = streams_of[device]
        self._own_lists: dict[tuple[int, bool], int] = {}
        self._slabs: dict[int, int] = {}  # The size of each slab that we have had a block from.
        self._ours_in_slab: dict[int, int] = {}  # The bytes that we have in each large slab.
        self._slab_of_region: dict[int, int] = {}

    def take_from(self, nbytes: int, free_list: int) -> Region:
        raise NotImplementedError

    def give_back(self, region: Region) -> None:
        """Like `give`."""

    def free_idle_slabs(self) -> None:
        raise NotImplementedError

    def first_seen(self, region: Region) -> None:
        """`region` is from a slab that we have not met before."""

    def take(self, nbytes: int, on_legacy: bool) -> Region:
        is_apart = nbytes < _TINY and self.terms.stream_safe
        if is_apart or not (on_legacy or self._streams.is_legacy_idle()):
            own = self._take_own(nbytes, on_legacy)
            own.apart = is_apart
            return own
        region = self._take_shared(nbytes, on_legacy, self.terms.stream_safe)
        if region is not None:
            return region
        try:
            return self._take_own(nbytes, on_legacy)
        except MemoryError:  # With no other room, we cut from any slab.
            region = self._take_shared(nbytes, on_legacy, False)
            if region is None:
                raise
            return region

    def give(self, region: Region, on_legacy: bool) -> None:
        self.give_back(region)
        start = self._slab_of_region.pop(region.ptr, None)
        if start in self._ours_in_slab:
            self._ours_in_slab[start] -= region.size

    def trim(self) -> None:
        self.free_idle_slabs()
        self._forget_slabs_that_are_gone()

    def has_room(self, nbytes: int, idle_bytes: int) -> bool:
        """Our best guess. The library may have blocks of its own in a slab that we think idle."""
        if nbytes < self.terms.large_bytes:
            return True
        if idle_bytes < nbytes:
            return False
        for start, ours in list(self._ours_in_slab.items()):
            size = self._slabs.get(start, 0)
            if size - ours >= nbytes and not self.is_too_large(size, nbytes):
                if memory.slab_around(start) == (start, size):
                    return True
        return False

    def is_too_large(self, slab_bytes: int, nbytes: int) -> bool:
        if slab_bytes < self.terms.large_bytes:
            return False
        return slab_bytes // SMALLEST_SHARE > nbytes

    def _take_shared(self, nbytes: int, on_legacy: bool, spares_slabs: bool) -> Region | None:
        region = self.take_from(nbytes, SHARED)
        try:
            slab_bytes = self._note_slab(region)
            # Another thread may have freed this very memory since we last asked.
            is_ready = on_legacy or self._streams.is_legacy_idle()
        except BaseException:
            self.give(region, True)
            raise
        if is_ready and not (spares_slabs and self.is_too_large(slab_bytes, nbytes)):
            region.early = True
            return region
        self.give(region, True)
        region.handle = None
        return None

    def _take_own(self, nbytes: int, on_legacy: bool) -> Region:
        """The sizes in one list differ by a factor of 8 at most, but for the tiniest."""
        key = max(nbytes.bit_length(), 17) // 3 if nbytes >= _TINY else 0, on_legacy
        if key not in self._own_lists:
            self._own_lists[key] = self._streams.gpu.new_stream().handle
        region = self.take_from(nbytes, self._own_lists[key])
        try:
            self._note_slab(region)
        except BaseException:
            self.give(region, True)
            raise
        region.early = on_legacy and not self.is_expandable
        return region

    def _note_slab(self, region: Region) -> int:
        """Returns the size of the slab that `region` was cut from."""
        start, size = memory.slab_around(region.ptr) or (region.ptr, region.size)
        if self._slabs.get(start) != size:
            self.first_seen(region)
            self._slabs[start] = size
            self._ours_in_slab.pop(start, None)
            if size <= max(2 * region.size, _SMALLEST_SLAB):  # It may be for this request.
                self.new_slab_bytes += size
        if size >= self.terms.large_bytes:
            self._slab_of_region[region.ptr] = start
            self._ours_in_slab[start] = self._ours_in_slab.get(start, 0) + region.size
        return size

    def _forget_slabs_that_are_gone(self) -> None:
        for start, size in list(self._slabs.items()):
            if memory.slab_around(start) != (start, size):
                del self._slabs[start]
                self._ours_in_slab.pop(start, None)
