cdef class Contexts:
    cdef object _numba, _ask_numba
    cdef dict _devices

    cpdef tuple current(self)
