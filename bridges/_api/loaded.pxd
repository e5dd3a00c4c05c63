from bridges._arrays.numba_arrays cimport Arrays


cdef class Loaded:
    cdef public Arrays arrays
    cdef readonly object cupy_array, cupy_stream, cupy_shared, cupy_unowned, cupy_pointer

    cpdef Arrays numba(self)
