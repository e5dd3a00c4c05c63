"""What the fake driver keeps: memory, queued work, and caches of freed memory."""

import bisect
import ctypes
import mmap
from collections import defaultdict
from dataclasses import dataclass

CARD_BYTES = 2 << 30
NOT_INITIALIZED, NO_DEVICE, NOT_FOUND = 3, 100, 500
INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE, NOT_READY = 1, 201, 400, 600
NOT_PERMITTED, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED = 800, 900, 901
CAPTURE_ISOLATION, CAPTURE_IMPLICIT, CAPTURED_EVENT = 905, 906, 907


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
        self.taken = {}
        self._gaps = [
            (self.start, self.start + addresses)
        ]  # Sorted, and never touching each other.

    def allocate(self, nbytes):
        size = nbytes + -nbytes % 256
        for place, (start, end) in enumerate(self._gaps):
            if end - start >= size and nbytes <= self._free_bytes:
                self._free_bytes -= nbytes
                self._gaps[place : place + 1] = [(start + size, end)] * (end > start + size)
                self.taken[start] = nbytes
                return start
        raise MemoryError

    def free(self, ptr):
        """Return whether it was allocated."""
        nbytes = self.taken.pop(ptr, None)
        if nbytes is None:
            return False
        self._free_bytes += nbytes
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


class Cache:
    """A pool that reuses a freed block of the same size at once. It is the driver's."""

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


class Slabs(Cache):
    """A pool that cuts the best fit from an idle slab, and joins idle pieces of one slab."""

    def __init__(self, allocate, free):
        super().__init__(allocate, free)
        self.slabs = {}  # start -> (size, shelf)
        self.pieces = {}  # start of each idle piece -> (size, start of its slab)
        self._ends = {}  # end of each idle piece -> its start
        self._out = {}  # start of each piece in use -> start of its slab
        self.allocations = self.growths = 0

    def take(self, nbytes, shelf=None, limit=0):
        fits = [
            (size, ptr)
            for ptr, (size, slab) in self.pieces.items()
            if size >= nbytes and self.slabs[slab][1] == shelf
        ]
        if fits:
            size, ptr = min(fits)
            slab = self._remove_piece(ptr)
            if size > nbytes:
                self._add_piece(ptr + nbytes, size - nbytes, slab)
        else:
            if limit and self.reserved + nbytes > limit:
                raise MemoryError
            slab = ptr = self._allocate(nbytes)
            self.slabs[slab] = nbytes, shelf
            self.reserved += nbytes
            self.growths += 1
        self._out[ptr] = slab
        self.used += nbytes
        self.allocations += 1
        return ptr

    def give(self, ptr, nbytes, shelf=None):
        self.used -= nbytes
        slab, end = self._out.pop(ptr), ptr + nbytes
        if end in self.pieces and self.pieces[end][1] == slab:
            nbytes += self.pieces[end][0]
            self._remove_piece(end)
        if ptr != slab and ptr in self._ends:
            before = self._ends[ptr]
            self._remove_piece(before)
            ptr, nbytes = before, nbytes + ptr - before
        self._add_piece(ptr, nbytes, slab)

    def trim(self):
        for ptr, (size, slab) in list(self.pieces.items()):
            if size == self.slabs[slab][0]:
                self._remove_piece(ptr)
                del self.slabs[slab]
                self.reserved -= size
                self._free(slab, size)

    def _add_piece(self, ptr, nbytes, slab):
        self.pieces[ptr], self._ends[ptr + nbytes] = (nbytes, slab), ptr

    def _remove_piece(self, ptr):
        nbytes, slab = self.pieces.pop(ptr)
        del self._ends[ptr + nbytes]
        return slab
