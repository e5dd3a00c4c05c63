cdef class Lock:
    cdef void *_lock
    cdef unsigned long _holder

    cdef bint is_mine(self) noexcept
    cdef bint try_acquire(self) noexcept
    cdef int acquire(self) except -1
    cdef void release(self) noexcept
