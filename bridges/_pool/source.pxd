cimport cython

from bridges._pool.fences cimport Fence, KnownStream


cdef class Source:
    cdef readonly int device
    cdef public str name
    cdef readonly long long granularity
    cdef public long long taken_bytes, wrapped_bytes
    cdef public object terms
    cdef public bint caches, is_shared, is_quiet, located, host_visible, reusable, lost
    cdef public bint can_shrink, grows_unseen


@cython.final
cdef class Region:
    cdef readonly Source source
    cdef readonly object ptr
    cdef readonly long long size, nbytes, born, held_since
    cdef public object handle, key, caller
    cdef public bint early, apart, is_handed_over, is_in_new_slab
    cdef public long long owed, slab_bytes
    cdef public int reach
    cdef public KnownStream home
    cdef public Fence last_owner, latest_use
    cdef public dict uses
    cdef public list keepers, fences, guesses
