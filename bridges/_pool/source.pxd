cimport cython

from bridges._pool.fences cimport Fence, KnownStream


cdef class Source:
    cdef readonly int device
    cdef public str name
    cdef readonly long long granularity
    cdef public long long taken_bytes, new_slab_bytes
    cdef public object terms
    cdef public bint caches, is_shared, is_quiet, located, host_visible, reusable, lost


@cython.final
cdef class Region:
    cdef readonly Source source
    cdef readonly object ptr
    cdef readonly long long size, nbytes, born, held_since
    cdef public object handle, key, caller
    cdef public bint early, apart, is_handed_over
    cdef public int reach
    cdef public KnownStream home
    cdef public Fence last_owner, latest_use
    cdef public dict uses
    cdef public list keepers, fences, guesses
