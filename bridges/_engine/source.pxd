from bridges._cuda.captures cimport Period


cdef class Source:
    cdef readonly int device
    cdef public str name
    cdef readonly long long granularity
    cdef public long long taken_bytes, new_slab_bytes
    cdef public object terms, after_give
    cdef public bint caches, located, host_visible, reusable, lost


cdef class Region:
    cdef readonly Source source
    cdef readonly object ptr
    cdef readonly long long size, nbytes
    cdef public object handle
    cdef readonly bint apart
    cdef public long long ready_since
    cdef public object key
    cdef public Period born, died
