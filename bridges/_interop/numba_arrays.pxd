cimport cython

from bridges._clients.numba.pointers cimport Pointer, pointer_to


cdef class Template:
    cdef public object array_class, dtype, launch_layout, nbytes, shape, size, start, strides
    cdef public dict attributes


cdef class Arrays:
    cdef readonly object numba, library, array_class, pointer_class, template
    cdef readonly dict seen
    cdef readonly bint fast
    cdef object _devicearray, _odd_class, _view_class

    cpdef Template template_for_new(self, shape, dtype, strides, order)
    @cython.locals(template=Template)
    cdef Template _one_dimensional(self, length, dtype)
    cpdef view(self, Template template, ptr, stream, int device, keeps)
    @cython.locals(attributes=dict)
    cpdef build(self, Template template, Pointer pointer, stream)
