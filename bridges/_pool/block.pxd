cimport cython

from bridges._pool.source cimport Region


@cython.freelist(8)
cdef class Block:
    cdef readonly object ptr, library, _pool, _freed_by
    cdef readonly long long nbytes
    cdef readonly Region _region
    cdef bint _listed
    cdef public long long _serial
    cdef public object _line

    cpdef _drop(self)


cdef class Owner:
    cdef readonly Block block


@cython.locals(owner=Owner)
cpdef Owner own(Block block)
