"""What the fake driver keeps: memory and queued work."""

import bisect
import ctypes
import itertools
import mmap
from dataclasses import dataclass

CARD_BYTES = 2 << 30
NOT_INITIALIZED, NO_DEVICE, NOT_FOUND = 3, 100, 500
INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE, NOT_READY = 1, 201, 400, 600
NOT_PERMITTED, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 800, 900, 901
CAPTURE_ISOLATION, CAPTURE_IMPLICIT, CAPTURED_EVENT = 905, 906, 907
_ids = itertools.count(1)


class Refusal(Exception):
    pass


class Space:
    """Addresses backed by host memory. The lowest free one is handed out first."""

    def __init__(self, nbytes):
        # As on a real card, there are more addresses than bytes, so that gaps waste no memory.
        addresses = 3 * nbytes
        self._backing = mmap.mmap(-1, addresses, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._free_bytes = nbytes
        self.start = ctypes.addressof(ctypes.c_char.from_buffer(self._backing))
        self.taken, self.ids = {}, {}
        self._gaps = [
            (self.start, self.start + addresses)
        ]  # Sorted, and never touching each other.

    def allocate(self, nbytes):
        size = nbytes + -nbytes % 512
        for place, (start, end) in enumerate(self._gaps):
            if end - start >= size and nbytes <= self._free_bytes:
                self._free_bytes -= nbytes
                self._gaps[place : place + 1] = [(start + size, end)] * (end > start + size)
                self.taken[start], self.ids[start] = nbytes, next(_ids)
                return start
        raise MemoryError

    def free(self, ptr):
        """Return whether it was allocated."""
        nbytes = self.taken.pop(ptr, None)
        if nbytes is None:
            return False
        self._free_bytes += nbytes
        start, end = ptr, ptr + nbytes + -nbytes % 512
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
        return self._free_bytes

    def around(self, ptr):
        if ptr in self.taken:
            return ptr, self.taken[ptr]
        return next(((s, n) for s, n in self.taken.copy().items() if s <= ptr < s + n), None)


@dataclass(eq=False)
class Work:
    device: int
    ptr: int
    nbytes: int
    after: set  # The work that it was queued behind.
    callback: object = None  # A host function, which is called as it finishes.
    done: bool = False
    was_waited_for: bool = False  # The host blocked on it, as it must not on a persistent kernel.
