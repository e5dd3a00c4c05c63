cdef class Lock:
    cdef void *_gate
    cdef bint _gate_is_open
    cdef unsigned long _holder
    cdef int _waiters, _impatient

    cdef bint is_mine(self) noexcept
    cdef bint try_acquire(self) noexcept
    cdef int acquire(self) except -1
    cdef void release(self) noexcept
    cdef int _wait(self) except -1
    cdef void _wake_one(self) noexcept
