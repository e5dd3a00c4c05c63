cimport cython


@cython.final
cdef class Captures:
    cdef readonly list in_progress, pauses
    cdef dict _by_id
    cdef list _ours_ended
    cdef long long _count
