cimport cython

from bridges._engine.blocks cimport Block, LiveBlocks
from bridges._engine.held cimport HeldRegions
from bridges._engine.source cimport Region, Source
from bridges._engine.waiting cimport FenceQueue
from bridges._engine.watched cimport Watched


cdef class Engine(LiveBlocks):
    cdef public long long granularity
    cdef readonly HeldRegions held
    cdef readonly Watched watched

    cpdef long long smallest_for(self, long long nbytes)
    @cython.locals(least=cython.longlong, spare=cython.longlong)
    cpdef long long largest_for(self, long long nbytes)
    @cython.locals(least=cython.longlong, most=cython.longlong, block=Block, region=Region)
    cpdef Block reuse(self, long long nbytes, library)
    @cython.locals(block=Block)
    cpdef give_unused(self, Region region)
    cpdef bint is_unused(self)
    cpdef _take(self, Block block, supplier, size, stream)
    cdef _leave_if_empty(self)
    cdef _add_region(self, Region region)
    cdef _hold(self, Region region)
    cpdef _after_changes(self)
    cpdef _repair(self)
    @cython.locals(region=Region, source=Source)
    cdef Region _fetch(self, supplier, nbytes, stream)
    @cython.locals(waiting=FenceQueue, region=Region, block=Block)
    cpdef _reclaim(self, nbytes, library, among)
    @cython.locals(block=Block, region=Region)
    cpdef _write_off(self)
