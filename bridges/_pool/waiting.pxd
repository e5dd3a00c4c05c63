cimport cython

from bridges._pool.source cimport Region


@cython.final
cdef class Lines:
    cdef readonly dict by_key
    cdef readonly long long nbytes, count

    cpdef add(self, key, Region region)
    @cython.locals(region=Region)
    cpdef Region pop(self, key)
    @cython.locals(region=Region, found=Region)
    cpdef tuple oldest(self)
