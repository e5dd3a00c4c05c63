"""Held regions that can serve a request without a call to their source."""

from __future__ import annotations

import operator

from bridges._pool.source import Region

by_age = operator.attrgetter("held_since")


def class_of(size: int) -> int:
    """Sizes fall into classes that are each about 3% wide, numbered from the smallest up."""
    doublings = 0
    while size >= 1024:
        size >>= 4
        doublings += 4
    while size >= 64:
        size >>= 1
        doublings += 1
    return (doublings << 5) + size


class ReadyList:
    """Those of one home stream, or those that are finished. The device's lock guards this."""

    def __init__(self) -> None:
        # A loop asks again for what it has just freed, so the latest region is kept at hand.
        self._latest: Region | None = None
        self._by_class: dict[int, list[Region]] = {}  # In each class, the latest to come is last.
        self.nbytes = 0
        self.count = 0

    def add(self, region: Region) -> None:
        earlier, self._latest = self._latest, region
        if earlier is not None:
            number = class_of(earlier.size)
            regions = self._by_class.get(number)
            if regions is None:
                regions = self._by_class[number] = []
            regions.append(earlier)
        self.nbytes += region.size
        self.count += 1

    def pop(self, least: int, most: int) -> Region | None:
        """Take out a region whose size is from `least` to `most`, and near the least if it can."""
        region = self.find(least, most)
        if region is not None:
            self.remove(region)
        return region

    def find(self, least: int, most: int) -> Region | None:
        latest = self._latest
        if not self.count:
            return None
        if latest is not None and latest.size == least:
            return latest
        for number in range(class_of(least), class_of(most) + 1):
            regions = self._by_class.get(number)
            if regions is not None:
                for place in range(len(regions) - 1, -1, -1):
                    region = regions[place]
                    if least <= region.size <= most:
                        return region
        return latest if latest is not None and least <= latest.size <= most else None

    def remove(self, region: Region) -> None:
        if region is self._latest:
            self._latest = None
        else:
            regions = self._by_class[class_of(region.size)]
            if regions[-1] is region:
                regions.pop()
            else:
                regions.remove(region)
        self.nbytes -= region.size
        self.count -= 1

    def regions(self) -> list[Region]:
        """The oldest comes first."""
        found = [] if self._latest is None else [self._latest]
        for regions in list(self._by_class.values()) if self.count else ():
            found += regions
        found.sort(key=by_age)
        return found

    def recount(self) -> None:
        self.count = sum(map(len, self._by_class.values())) + (self._latest is not None)
        self.nbytes = sum([region.size for region in self.regions()])
