"""The compiled version of `_lock.py`.

The GIL guards these fields: C code keeps it until it lets go of it by name, whatever debugger or
signal there may be. So the system's lock, `_gate`, is needed only to put a waiting thread to sleep.
"""

from cpython.exc cimport PyErr_CheckSignals

cdef extern from "pythread.h" nogil:
    void *PyThread_allocate_lock()
    void PyThread_free_lock(void *lock)
    int PyThread_acquire_lock_timed(void *lock, long long microseconds, int interruptible)
    void PyThread_release_lock(void *lock)
    unsigned long PyThread_get_thread_ident()
    int PY_LOCK_ACQUIRED

cdef enum:
    NOBODY = 0
    PATIENCE = 2  # How often a waiter may wake to find the lock taken, before others give way.


cdef class Lock:
    def __cinit__(self):
        self._gate = PyThread_allocate_lock()
        if self._gate == NULL:
            raise MemoryError
        PyThread_acquire_lock_timed(self._gate, 0, 0)

    def __dealloc__(self):
        if self._gate != NULL:
            PyThread_free_lock(self._gate)

    cdef bint is_mine(self) noexcept:
        return self._holder != NOBODY and self._holder == PyThread_get_thread_ident()

    cdef bint try_acquire(self) noexcept:
        if self._holder != NOBODY or self._impatient:
            return False
        self._holder = PyThread_get_thread_ident()
        return True

    cdef int acquire(self) except -1:
        cdef int tries = 0
        if self.try_acquire():
            return 0
        self._waiters += 1
        try:
            while True:
                self._wait()
                if self._holder == NOBODY:
                    self._holder = PyThread_get_thread_ident()
                    return 0
                tries += 1
                self._impatient += tries == PATIENCE
        finally:
            self._waiters -= 1
            self._impatient -= tries >= PATIENCE
            if self._holder == NOBODY:  # An interrupt ended the wait, so the turn goes to another.
                self._wake_one()

    cdef void release(self) noexcept:
        self._holder = NOBODY
        self._wake_one()

    cdef int _wait(self) except -1:
        cdef int status
        with nogil:
            status = PyThread_acquire_lock_timed(self._gate, -1, 1)
        if status == PY_LOCK_ACQUIRED:
            self._gate_is_open = False
            return 0
        return PyErr_CheckSignals()

    cdef void _wake_one(self) noexcept:
        if self._waiters and not self._gate_is_open:
            self._gate_is_open = True
            PyThread_release_lock(self._gate)
