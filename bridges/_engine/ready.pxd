cimport cython

from bridges._engine.source cimport Region


cdef class ReadyList:
    cdef dict _by_size
    cdef list _sizes, _latest
    cdef long long _latest_size
    cdef readonly long long nbytes, count

    @cython.locals(stack=list)
    cdef add(self, Region region)
    @cython.locals(stack=list, region=Region, place=Py_ssize_t)
    cdef Region pop(self, long long least, long long most)
    cdef remove(self, Region region)
    cpdef list regions(self)
    cdef recount(self)
    @cython.locals(stack=list)
    cdef list _stack_of(self, long long size)
    cdef _forget(self, size)
