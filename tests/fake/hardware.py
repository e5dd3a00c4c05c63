"""What the fake driver keeps: memory, queued work, and caches of freed memory."""

import bisect
import ctypes
import mmap
from collections import defaultdict
from dataclasses import dataclass

CARD_BYTES = 2 << 30
INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE, NOT_READY = 1, 201, 400, 600
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_IMPLICIT = 900, 901, 906


class Refusal(Exception):
    pass


class Space:
    """Addresses backed by host memory. The lowest free one is handed out first."""

    def __init__(self, nbytes):
        self._backing = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.start = ctypes.addressof(ctypes.c_char.from_buffer(self._backing))
        self.nbytes = nbytes
        self.taken = {}
        self._gaps = [(self.start, self.start + nbytes)]  # Sorted, and never touching each other.

    def allocate(self, nbytes):
        size = nbytes + -nbytes % 256
        for place, (start, end) in enumerate(self._gaps):
            if end - start >= size:
                self._gaps[place : place + 1] = [(start + size, end)] * (end > start + size)
                self.taken[start] = nbytes
                return start
        raise MemoryError

    def free(self, ptr):
        """Return whether it was allocated."""
        nbytes = self.taken.pop(ptr, None)
        if nbytes is None:
            return False
        start, end = ptr, ptr + nbytes + -nbytes % 256
        first = last = bisect.bisect(self._gaps, (start, end))
        if first and self._gaps[first - 1][1] == start:
            first -= 1
            start = self._gaps[first][0]
        if last < len(self._gaps) and self._gaps[last][0] == end:
            end = self._gaps[last][1]
            last += 1
        self._gaps[first:last] = [(start, end)]
        return True

    def free_bytes(self):
        return self.nbytes - sum(self.taken.copy().values())

    def around(self, ptr):
        return next(((s, n) for s, n in self.taken.copy().items() if s <= ptr < s + n), None)


@dataclass(eq=False)
class Work:
    device: int
    stream: int
    ptr: int
    nbytes: int
    done: bool = False
    barred: bool = False  # all later work in the context is ordered after it


class Cache:
    """A pool that reuses a freed block of the same size at once."""

    def __init__(self, allocate, free):
        self._allocate, self._free = allocate, free
        self.idle = defaultdict(list)
        self.reserved = self.used = self.most_used = 0

    def take(self, nbytes, shelf=None, limit=0):
        if stack := self.idle.get((shelf, nbytes)):
            ptr = stack.pop()
        else:
            if limit and self.reserved + nbytes > limit:
                raise MemoryError
            ptr = self._allocate(nbytes)
            self.reserved += nbytes
        self.used += nbytes
        self.most_used = max(self.most_used, self.used)
        return ptr

    def take_or_trim(self, *args):
        try:
            return self.take(*args)
        except MemoryError:
            self.trim()
            return self.take(*args)

    def give(self, ptr, nbytes, shelf=None):
        self.used -= nbytes
        self.idle[shelf, nbytes].append(ptr)

    def trim(self):
        for (_, nbytes), stack in list(self.idle.items()):
            while stack:
                self.reserved -= nbytes
                self._free(stack.pop(), nbytes)
