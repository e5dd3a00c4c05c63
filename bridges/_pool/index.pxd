cimport cython

from bridges._pool.source cimport Region


cdef class RegionIndex:
    cdef readonly dict regions
    cdef set _levels

    cdef add(self, Region region)
    cdef remove(self, Region region)
    @cython.locals(region=Region)
    cpdef Region around(self, ptr)
    @cython.locals(region=Region)
    cdef recount(self)
