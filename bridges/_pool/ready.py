"""Held regions that can serve a request without a call to their source."""

from __future__ import annotations

import operator

from bridges._pool.source import Region

_held_since = operator.attrgetter("held_since")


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
        self._by_class: dict[int, list[Region]] = {}  # In each class, the latest to come is last.
        self.nbytes = 0
        self.count = 0

    def add(self, region: Region) -> None:
        number = class_of(region.size)
        regions = self._by_class.get(number)
        if regions is None:
            regions = self._by_class[number] = []
        regions.append(region)
        self.nbytes += region.size
        self.count += 1

    def pop(self, least: int, most: int) -> Region | None:
        """Take out a region whose size is from `least` to `most`, from the smallest class."""
        region = self.find(least, most)
        if region is not None:
            self.remove(region)
        return region

    def find(self, least: int, most: int) -> Region | None:
        if not self.count:
            return None
        for number in range(class_of(least), class_of(most) + 1):
            regions = self._by_class.get(number)
            if regions is not None:
                for place in range(len(regions) - 1, -1, -1):
                    region = regions[place]
                    if least <= region.size <= most:
                        return region
        return None

    def remove(self, region: Region) -> None:
        regions = self._by_class[class_of(region.size)]
        if regions[-1] is region:
            regions.pop()
        else:
            regions.remove(region)
        self.nbytes -= region.size
        self.count -= 1

    def regions(self) -> list[Region]:
        """The oldest comes first."""
        found: list[Region] = []
        for regions in list(self._by_class.values()) if self.count else ():
            found += regions
        found.sort(key=_held_since)
        return found

    def recount(self) -> None:
        self.count = sum(map(len, self._by_class.values()))
        self.nbytes = sum([region.size for region in self.regions()])
