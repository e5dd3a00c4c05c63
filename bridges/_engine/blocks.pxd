cimport cython

from bridges._cuda.captures cimport Period, Timeline
from bridges._engine.index cimport RegionIndex
from bridges._engine.source cimport Region
from bridges._guarded cimport Guarded

cdef list _observers
cdef Timeline _timeline
cdef class LiveBlocks


@cython.freelist(8)
cdef class Block:
    cdef readonly object ptr
    cdef readonly long long nbytes
    cdef readonly object library
    cdef readonly LiveBlocks _engine
    cdef readonly Region _region
    cdef bint _listed
    cdef Period _died
    cdef public long long _serial
    cdef public object _line

    cpdef _drop(self)


cdef class Owner:
    cdef readonly Block block


@cython.locals(owner=Owner)
cpdef Owner own(Block block)


cdef class LiveBlocks(Guarded):
    cdef readonly int device
    cdef readonly object pool
    cdef readonly bint frozen
    cdef object _is_exiting
    cdef readonly dict allocations
    cdef readonly RegionIndex index
    cdef readonly long long live_bytes, blocks_made
    cdef public long long peak_bytes

    cpdef free(self, Block block)
    cpdef Block unlisted(self, Block block, ptr, long long nbytes, library)
    @cython.locals(block=Block)
    cpdef Block _new_block(self, Region region, long long nbytes, library)
    cdef _fill(self, Block block, Region region)
    cdef _list(self, Block block)
    cdef _announce(self, Block block)
    @cython.locals(block=Block, region=Region)
    cpdef _apply(self, change)
    cdef _add_region(self, Region region)
    cdef _hold(self, Region region)
    @cython.locals(block=Block)
    cpdef _repair(self)
