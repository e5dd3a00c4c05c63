"""Held regions that the GPU may still touch, in a line for each stream or graph."""

from __future__ import annotations

from collections import deque

from bridges._pool.source import Region


class Lines:
    """The device's lock guards changes. `oldest` and `newest` may be read without it."""

    def __init__(self) -> None:
        self.by_key: dict[object, deque[Region]] = {}  # In each line, the oldest comes first.
        self.nbytes = 0
        self.count = 0

    def add(self, key: object, region: Region) -> None:
        line = self.by_key.get(key)
        if line is None:
            line = self.by_key[key] = deque()
        line.append(region)
        self.nbytes += region.size
        self.count += 1

    def pop(self, key: object) -> Region:
        line = self.by_key[key]
        region = line.popleft()
        self.nbytes -= region.size
        self.count -= 1
        if not line:
            del self.by_key[key]
        return region

    def oldest(self) -> tuple[object, Region | None]:
        """The region that was freed first among those at the head of a line, and its key."""
        found_key, found = None, None
        for key, line in list(self.by_key.items()):
            try:
                region = line[0]
            except IndexError:  # Another thread has just emptied it.
                continue
            if found is None or region.held_since < found.held_since:
                found_key, found = key, region
        return found_key, found

    def newest(self) -> list[Region]:
        """The last region of each line."""
        return [region for line in list(self.by_key.values()) for region in _last_of(line)]

    def regions(self) -> list[Region]:
        return [region for line in list(self.by_key.values()) for region in list(line)]

    def recount(self) -> None:
        self.by_key = {key: line for key, line in self.by_key.items() if line}
        self.count = len(self.regions())
        self.nbytes = sum([region.size for region in self.regions()])


def _last_of(line: deque[Region]) -> list[Region]:
    try:
        return [line[-1]]
    except IndexError:
        return []
