cimport cython

from bridges._pool.source cimport Region


@cython.locals(doublings=Py_ssize_t)
cdef Py_ssize_t class_of(long long size) noexcept


@cython.final
cdef class ReadyList:
    cdef Region _latest
    cdef dict _by_class
    cdef readonly long long nbytes, count

    @cython.locals(earlier=Region, regions=list)
    cdef add(self, Region region)
    @cython.locals(region=Region)
    cdef Region pop(self, long long least, long long most)
    @cython.locals(number=Py_ssize_t, place=Py_ssize_t, regions=list, region=Region, latest=Region)
    cdef Region find(self, long long least, long long most)
    @cython.locals(regions=list)
    cpdef remove(self, Region region)
    @cython.locals(regions=list, found=list)
    cpdef list regions(self)
