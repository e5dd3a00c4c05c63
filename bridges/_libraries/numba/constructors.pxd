cimport cython

from bridges._arrays.contexts cimport Contexts
from bridges._arrays.numba_arrays cimport Arrays, Template
from bridges._arrays.pointers cimport Pointer, block_of, hand_out, pointer_to
from bridges._pool.uses cimport fix_last_owner


cdef class Constructors:
    cdef Arrays _arrays
    cdef Contexts _contexts
    cdef object _driver, _resolve_dtype

    @cython.locals(template=Template)
    cdef _new(self, shape, dtype, strides, order, stream)
    @cython.locals(template=Template)
    cdef _view(self, interface, owner, sync)
    cdef Template _template_for(self, interface, owner)
