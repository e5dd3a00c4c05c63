cimport cython

from bridges._pool.fences cimport KnownStream
from bridges._pool.held cimport Held
from bridges._pool.source cimport Region, Source


@cython.final
cdef class Supply:
    cdef Held _held
    cdef readonly Source source, standby
    cdef readonly object terms, limit, used_at_first
    cdef public object budget
    cdef public Source wrapper
    cdef object _open_standby, _standby_used_at, _most_taken, _most_used_before
    cdef tuple _earlier

    cdef long long rounded(self, long long nbytes)
    @cython.locals(region=Region, legacy=KnownStream, on_legacy=cython.bint)
    cpdef Region take(self, nbytes, KnownStream home)
    cpdef tuple others(self)


cdef bint _may_use_legacy(Source source, bint is_home) except -1
