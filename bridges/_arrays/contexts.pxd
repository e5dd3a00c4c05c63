cdef class Contexts:
    cdef object _numba, _ask_numba
    cdef dict _devices

    cpdef tuple current(self)
    cdef _prepared(self)
    cdef _known_device(self)


cdef class _Attached:
    cdef object _thread, _before, _context
