"""Sources that cut blocks from larger slabs, as CuPy's pool and PyTorch's allocator do.

A slab can go back to the card only when all of it is idle, and idle slabs cannot be joined. So we
never cut a small block from a huge slab, and we keep track of which slabs could serve a request.
"""

from __future__ import annotations

from bridges._cuda import memory
from bridges._cuda.context import gpus
from bridges._cuda.streams import Stream
from bridges._engine.source import Region, Source

# A large slab serves only blocks of at least this share of it.
SMALLEST_SHARE = 8
_SMALLEST_SLAB = 20 << 20  # PyTorch takes this much for a request of a few MiB.


class SlabSource(Source):
    """A subclass says how to take from a free list and give back. Each list belongs to a stream.

    The shared list is the one that the library itself uses. A block that would be cut from too
    large a slab there comes from a list of our own, which has only blocks of about its size.
    """

    def __init__(self, device: int, name: str, granularity: int) -> None:
        super().__init__(device, name, granularity)
        self._own_lists: dict[int, Stream] = {}
        self._slabs: dict[int, int] = {}  # The size of each slab that we have had a block from.
        self._ours_in_slab: dict[int, int] = {}  # The bytes that we have in each large slab.
        self._slab_of_region: dict[int, int] = {}
        self._is_full = False  # A list of our own could not grow, so we cut wherever there is room.

    def take_shared(self, nbytes: int, stream: Stream) -> Region:
        """Like `take`. With our own stream, the region comes from the shared list."""
        raise NotImplementedError

    def take_from(self, nbytes: int, free_list: Stream) -> Region:
        raise NotImplementedError

    def give_back(self, region: Region) -> None:
        """Like `give`."""

    def free_idle_slabs(self) -> None:
        raise NotImplementedError

    def first_seen(self, region: Region) -> None:
        """`region` is from a slab that we have not met before."""

    def take(self, nbytes: int, stream: Stream) -> Region:
        region = self.take_shared(nbytes, stream)
        start, size = self._slab_of(region)
        if self.is_too_large(size, nbytes) and stream is gpus[self.device].stream:
            self.give_back(region)
            region.handle = None
            try:
                region = self.take_from(nbytes, self._own_list(nbytes))
            except MemoryError:
                self._is_full = True
                region = self.take_shared(nbytes, stream)
            start, size = self._slab_of(region)
        if size >= self.terms.large_bytes:
            self._slab_of_region[region.ptr] = start
            self._ours_in_slab[start] = self._ours_in_slab.get(start, 0) + region.size
        return region

    def give(self, region: Region) -> None:
        self.give_back(region)
        start = self._slab_of_region.pop(region.ptr, None)
        if start in self._ours_in_slab:
            self._ours_in_slab[start] -= region.size

    def trim(self) -> None:
        self.free_idle_slabs()
        self._is_full = False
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
        if self._is_full or slab_bytes < self.terms.large_bytes:
            return False
        return slab_bytes // SMALLEST_SHARE > nbytes

    def _slab_of(self, region: Region) -> tuple[int, int]:
        try:
            start, size = memory.slab_around(region.ptr) or (region.ptr, region.size)
            if self._slabs.get(start) != size:
                self.first_seen(region)
                self._slabs[start] = size
                self._ours_in_slab.pop(start, None)
                if size <= max(2 * region.size, _SMALLEST_SLAB):  # It may be for this request.
                    self.new_slab_bytes += size
        except BaseException:
            self.give_back(region)
            raise
        return start, size

    def _own_list(self, nbytes: int) -> Stream:
        """The sizes in one list differ by a factor of 8 at most, but for the tiniest."""
        number = max(nbytes.bit_length(), 17) // 3
        if number not in self._own_lists:
            self._own_lists[number] = gpus[self.device].new_stream()
        return self._own_lists[number]

    def _forget_slabs_that_are_gone(self) -> None:
        for start, size in list(self._slabs.items()):
            if memory.slab_around(start) != (start, size):
                del self._slabs[start]
                self._ours_in_slab.pop(start, None)
