"""Held regions whose fence has passed. Each can serve a request without a call to its source."""

from __future__ import annotations

from bridges._engine.source import Region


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
    """The engine's lock guards this."""

    def __init__(self) -> None:
        self._by_class: list[list[Region]] = []  # In each class, the latest to come is last.
        self._added = 0
        self.nbytes = 0
        self.count = 0

    def add(self, region: Region) -> None:
        number = class_of(region.size)
        while len(self._by_class) <= number:
            self._by_class.append([])
        self._added += 1
        region.ready_since = self._added
        regions = self._by_class[number]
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
        number = class_of(least)
        while number < len(self._by_class):
            regions = self._by_class[number]
            for place in range(len(regions) - 1, -1, -1):
                region = regions[place]
                if least <= region.size <= most:
                    return region
            if number >= class_of(most):
                break
            number += 1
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
        found: list[Region] = []
        for regions in self._by_class if self.count else ():
            if regions:
                found += regions
        return found

    def recount(self) -> None:
        self.count = sum(map(len, self._by_class))
        self.nbytes = sum([region.size for region in self.regions()])
