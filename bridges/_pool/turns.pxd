cimport cython


@cython.final
cdef class Turns:
    cdef public long long most_frees, most_bytes
    cdef long long _frees, _nbytes

    cdef bint is_turn(self, long long nbytes, bint is_deferred) noexcept
