cimport cython

from bridges._arrays.arguments cimport Work
from bridges._arrays.numba_arrays cimport kernel_type
from bridges._arrays.pointers cimport Pointer, block_of

cdef frozenset _REALS, _COMPLEXES
cdef object _LEAST_INT, _MOST_INT


@cython.final
cdef class Packed:
    cdef object key, itemsize, before, after


cdef class Call(Work):
    cdef readonly list key, values, producers
    cdef readonly bint has_cupys

    cdef start(self, device)


@cython.final
cdef class Reader:
    cdef object _array_class, _view_class, _cupy_class, _shared_class
    cdef object _typeof, _prepare, _array_type
    cdef readonly object cupy_stream
    cdef tuple _tensor_classes, _other_classes
    cdef dict _layouts, _keys

    @cython.locals(call=Call)
    cpdef Call read(self, tuple arguments, int device)
    cdef bint _add(self, Call call, argument) except -1
    @cython.locals(pointer=Pointer, attributes=dict)
    cdef bint _add_numbas(self, Call call, array) except -1
    cdef bint _add_cupys(self, Call call, array) except -1
    cdef bint _add_tensor(self, Call call, tensor) except -1
    cdef bint _add_layout(self, Call call, Packed found, ptr) except -1
