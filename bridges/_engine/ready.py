"""Held regions whose fence has passed. Each can serve a request without a call to its source."""

from __future__ import annotations

from bisect import bisect_left, insort

from bridges._engine.source import Region


class ReadyList:
    """The engine's lock guards this."""

    def __init__(self) -> None:
        self._by_size: dict[int, list[Region]] = {}  # In the order in which the sizes came.
        self._sizes: list[int] = []  # The same sizes, sorted.
        self.nbytes = 0
        self.count = 0
        # Most programs repeat a size, so the list of the latest one is kept at hand.
        self._latest_size = 0
        self._latest: list[Region] = []

    def add(self, region: Region) -> None:
        stack = self._stack_of(region.size)
        if stack is None:
            self._by_size[region.size] = [region]
            insort(self._sizes, region.size)
        else:
            stack.append(region)
        self.nbytes += region.size
        self.count += 1

    def pop(self, least: int, most: int) -> Region | None:
        """Take out the smallest region whose size is from `least` to `most`, if there is one."""
        stack = self._stack_of(least)
        if stack is None:
            place = bisect_left(self._sizes, least)
            if place == len(self._sizes) or self._sizes[place] > most:
                return None
            stack = self._by_size[self._sizes[place]]
        region = stack.pop()
        if not stack:
            self._forget(region.size)
        self.nbytes -= region.size
        self.count -= 1
        return region

    def has(self, least: int, most: int) -> bool:
        place = bisect_left(self._sizes, least)
        return place < len(self._sizes) and self._sizes[place] <= most

    def remove(self, region: Region) -> None:
        stack = self._by_size[region.size]
        stack.remove(region)
        if not stack:
            self._forget(region.size)
        self.nbytes -= region.size
        self.count -= 1

    def regions(self) -> list[Region]:
        """The sizes that have been here longest come first."""
        return [region for stack in list(self._by_size.values()) for region in stack]

    def recount(self) -> None:
        self._latest_size = 0
        self._by_size = {size: stack for size, stack in self._by_size.items() if stack}
        self._sizes = sorted(self._by_size)
        self.nbytes = sum([region.size for region in self.regions()])
        self.count = len(self.regions())

    def _stack_of(self, size: int) -> list[Region] | None:
        if size == self._latest_size:
            return self._latest
        stack = self._by_size.get(size)
        if stack is not None:
            self._latest = stack
            self._latest_size = size
        return stack

    def _forget(self, size: int) -> None:
        self._latest_size = 0
        del self._by_size[size]
        del self._sizes[bisect_left(self._sizes, size)]
