cimport cython

from bridges._engine.source cimport Region


cdef class Batch:
    cdef readonly object fence
    cdef readonly list regions
    cdef bint barred


cdef class FenceQueue:
    cdef readonly list unfenced
    cdef readonly object batches
    cdef readonly long long unfenced_bytes, fenced_bytes

    cpdef add(self, Region region)
    @cython.locals(region=Region)
    cdef Region pop_unfenced(self, Py_ssize_t place)
    cdef seal(self, fence)
    @cython.locals(region=Region)
    cdef Region pop_fenced(self, Batch batch)
    cpdef list regions(self)
    cdef recount(self)


cdef class KeptByGraphs:
    cdef readonly object by_graph
