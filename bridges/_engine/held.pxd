cimport cython

from bridges._cuda.captures cimport Timeline
from bridges._engine.index cimport RegionIndex
from bridges._engine.ready cimport ReadyList
from bridges._engine.source cimport Region
from bridges._engine.waiting cimport Batch, FenceQueue, KeptByGraphs

cdef Timeline _timeline


cdef class HeldRegions:
    cdef RegionIndex _index
    cdef list _to_drop
    cdef readonly FenceQueue waiting
    cdef readonly ReadyList ready
    cdef readonly KeptByGraphs kept
    cdef readonly bint safe
    cdef readonly long long limit, batch_bytes, owners_dropped
    cdef Py_ssize_t _batch_blocks
    cdef bint _owes_fence

    cpdef bint can_move(self)
    @cython.locals(count=Py_ssize_t)
    cpdef bint has_full_batch(self)
    cpdef bint is_crowded(self, long long nbytes, bint host_visible)
    @cython.locals(waiting=FenceQueue, region=Region)
    cpdef seal(self, gpu)
    @cython.locals(ready=ReadyList, region=Region, room=cython.longlong, most=cython.longlong)
    cpdef shrink(self)
    @cython.locals(region=Region)
    cpdef give_ready(self, bint also_apart)
    cdef bint _is_over_limit(self)
    cdef _pass(self, Batch batch)
    cdef _bar(self, gpu, Batch batch)
    cdef _move_on(self, Region region, bint finished)
    cdef _graph_that_needs(self, Region region)
    cdef _give(self, Region region)
