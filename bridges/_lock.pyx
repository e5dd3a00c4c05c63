"""The compiled version of `_lock.py`."""

from cpython.exc cimport PyErr_CheckSignals

cdef extern from "pythread.h" nogil:
    void *PyThread_allocate_lock()
    void PyThread_free_lock(void *lock)
    int PyThread_acquire_lock_timed(void *lock, long long microseconds, int interruptible)
    void PyThread_release_lock(void *lock)
    unsigned long PyThread_get_thread_ident()
    int PY_LOCK_ACQUIRED


cdef class Lock:
    def __cinit__(self):
        self._lock = PyThread_allocate_lock()
        if self._lock == NULL:
            raise MemoryError

    def __dealloc__(self):
        if self._lock != NULL:
            PyThread_free_lock(self._lock)

    cdef bint is_mine(self) noexcept:
        return self._holder != 0 and self._holder == PyThread_get_thread_ident()

    cdef bint try_acquire(self) noexcept:
        if PyThread_acquire_lock_timed(self._lock, 0, 0) != PY_LOCK_ACQUIRED:
            return False
        self._holder = PyThread_get_thread_ident()
        return True

    cdef int acquire(self) except -1:
        cdef int status
        if self.try_acquire():
            return 0
        while True:
            with nogil:
                status = PyThread_acquire_lock_timed(self._lock, -1, 1)
            if status == PY_LOCK_ACQUIRED:
                self._holder = PyThread_get_thread_ident()
                return 0
            PyErr_CheckSignals()  # A signal ended the wait, and its handler may raise.

    cdef void release(self) noexcept:
        self._holder = 0
        PyThread_release_lock(self._lock)
