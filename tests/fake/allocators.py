"""Models of the libraries' allocators. A GPU test compares them with the real ones."""

import contextlib
from collections import defaultdict

MIB = 1 << 20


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

    def trim(self, keep=0):
        for (_, nbytes), stack in list(self.idle.items()):
            while stack and self.reserved > keep:
                self.reserved -= nbytes
                self._free(stack.pop(), nbytes)


class Slabs(Cache):
    """CuPy's pool. It cuts the best fit from an idle slab, and joins idle pieces of one slab."""

    granularity = 512

    def __init__(self, allocate, free):
        super().__init__(allocate, free)
        self.slabs = {}  # start -> (size, shelf)
        self.pieces = {}  # start of each idle piece -> (size, start of its slab)
        self._ends = {}  # end of each idle piece -> its start
        self._out = {}  # start of each piece in use -> (size, start of its slab)
        self.allocations = self.growths = 0

    def slab_sizes(self, nbytes):
        """The sizes that it tries to grow by, in turn."""
        return [nbytes]

    def may_serve(self, slab_bytes, nbytes):
        return True

    def is_worth_a_cut(self, nbytes, rest):
        return rest > 0

    def take(self, nbytes, shelf=None, limit=0):
        nbytes += -nbytes % self.granularity
        fits = [
            (size, ptr)
            for ptr, (size, slab) in self.pieces.items()
            if size >= nbytes and self.slabs[slab][1] == shelf
            if self.may_serve(self.slabs[slab][0], nbytes)
        ]
        size, ptr = min(fits) if fits else self._grow(nbytes, shelf, limit)
        slab = self._remove_piece(ptr)
        if self.is_worth_a_cut(nbytes, size - nbytes):
            self._add_piece(ptr + nbytes, size - nbytes, slab)
            size = nbytes
        self._out[ptr] = size, slab
        self.used += size
        self.allocations += 1
        return ptr

    def _grow(self, nbytes, shelf, limit):
        for size in self.slab_sizes(nbytes):
            with contextlib.suppress(MemoryError):
                if not limit or self.reserved + size <= limit:
                    slab = self._allocate(size)
                    self.slabs[slab] = size, shelf
                    self._add_piece(slab, size, slab)
                    self.reserved += size
                    self.growths += 1
                    return size, slab
        raise MemoryError

    def give(self, ptr, nbytes=None, shelf=None):
        nbytes, slab = self._out.pop(ptr)
        self.used -= nbytes
        end = ptr + nbytes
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


class RmmSlabs(Slabs):
    """RMM's pool. It tries to double, and then half as much, until the request alone is left."""

    granularity = 256

    def slab_sizes(self, nbytes):
        size = self.reserved
        while size > nbytes:
            yield size + -size % self.granularity
            size //= 2
        yield nbytes


class TorchSlabs(Slabs):
    """PyTorch's allocator. Blocks of up to 1 MiB have slabs of their own."""

    def slab_sizes(self, nbytes):
        if nbytes < 10 * MIB:
            return [2 * MIB if nbytes <= MIB else 20 * MIB]
        return [nbytes + -nbytes % (2 * MIB)]

    def may_serve(self, slab_bytes, nbytes):
        return (slab_bytes == 2 * MIB) == (nbytes <= MIB)

    def is_worth_a_cut(self, nbytes, rest):
        return rest > (0 if nbytes <= MIB else MIB)
