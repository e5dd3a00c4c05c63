cimport cython

from bridges._base.lock cimport Lock


cdef class Guarded:
    cdef Lock _lock
    cdef list _queue, _to_drop

    cpdef bint is_locked_here(self)
    cpdef submit(self, change)
    cdef _settle(self)
    cdef bint _apply_if_free(self, change) except -1
    @cython.locals(queue=list, done=Py_ssize_t)
    cdef _apply_queue(self)
    cdef _abandon(self)
    cpdef _apply(self, change)
    cpdef _after_changes(self)
    cpdef _repair(self)
