cimport cython

from bridges._arrays.arguments cimport Arguments, Work
from bridges._arrays.contexts cimport Contexts
from bridges._arrays.numba_arrays cimport Arrays, Template
from bridges._arrays.pointers cimport Pointer, part_of

cdef object _ndarray, _part


cdef class Methods:
    cdef Arrays _arrays
    cdef Contexts _contexts
    cdef Arguments _arguments
    cdef object _driver

    @cython.locals(template=Template)
    cdef bint _construct(self, array, shape, strides, dtype, stream, pointer) except -1
    @cython.locals(arrays=Arrays, template=Template)
    cdef _slice(self, array, key)
    cdef bint _fill(self, array, key, value, stream) except -1
    @cython.locals(work=Work)
    cdef bint _copy(self, array, source, stream) except -1


@cython.locals(pointer=Pointer)
cdef _address_for(Work work, array)
cdef bint _is_dense(array) except -1
cdef bint _has_only_ranges(key) except -1
