"""Every region that a pool has on one device, live or held, found by any address inside it."""

from __future__ import annotations

from bridges._pool.source import Region

# Keys are made by shifts, since Python runs signal handlers while it multiplies large integers.
_LEVEL_BITS = 6


class RegionIndex:
    """The device's lock guards this. It changes only when a region is taken or given back.

    A region's level is the largest power of two within its size. Addresses are cut into cells of
    that length, and as regions do not overlap, at most one of a level starts in each cell. So a
    search looks into three cells of each level, however many regions there are.

    The index also keeps each region alive, so that the garbage collector never hands one back to
    its source with no fence, and so that a repair can find one that is in no other list.
    """

    def __init__(self) -> None:
        self.regions: dict[int | None, Region] = {}
        self._levels: set[int] = set()  # Those that have been used.

    def add(self, region: Region) -> None:
        level = int(region.size).bit_length() - 1
        self._levels.add(level)
        key = (region.ptr >> level << _LEVEL_BITS) + level
        # Borrowed memory has no address here, and so gets a key that no search will try.
        if not region.ptr or key in self.regions:
            key = -id(region)
        self.regions[key] = region
        region.key = key
        region.source.taken_bytes += region.size

    def remove(self, region: Region) -> None:
        # The count falls first, since `recount` reaches only the sources that still have a region.
        region.source.taken_bytes -= region.size
        del self.regions[region.key]
        region.key = None

    def around(self, ptr: int) -> Region | None:
        for level in self._levels.copy():
            for cell in range((ptr >> level) - 2, (ptr >> level) + 1):
                region = self.regions.get((cell << _LEVEL_BITS) + level)
                if region is not None and 0 <= ptr - region.ptr < region.size:
                    return region
        return None

    def recount(self) -> None:
        for key, region in self.regions.items():
            region.key = key
            region.source.taken_bytes = region.source.wrapped_bytes
        for region in self.regions.values():
            region.source.taken_bytes += region.size
