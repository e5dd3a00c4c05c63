cimport cython

from bridges._arrays.pointers cimport pointer_to

cdef object _new, _dtype


cdef class Template:
    cdef readonly object dtype, nbytes, shape, start, strides
    cdef readonly bint is_forwards
    cdef public dict attributes


cdef class Arrays:
    cdef readonly object numba, library, array_class, view_class, pointer_class, _cached
    cdef dict _seen
    cdef readonly bint fast

    cpdef view(self, Template template, ptr, stream, int device, keeps)
    cpdef build(self, Template template, pointer, stream)
    cpdef Template template_for_new(self, shape, dtype, strides, order)
    @cython.locals(template=Template)
    cdef Template _one_dimensional(self, length, dtype)
    @cython.locals(template=Template)
    cpdef Template template_of(self, shape, strides, dtype)
    @cython.locals(attributes=dict)
    cdef _make(self, kind, Template template, pointer, stream)


cdef bint _is_for(Template template, dtype) except -1
@cython.locals(attributes=dict, known=tuple)
cpdef kernel_type(array)
