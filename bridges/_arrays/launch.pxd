cimport cython

from bridges._arrays.arguments cimport Arguments
from bridges._arrays.contexts cimport Contexts
from bridges._arrays.parameters cimport Call, Reader


cdef class Plan:
    cdef object _kernel, _function, _handle, _pack_into, _count
    cdef dict _functions
    cdef tuple _choices, _checked
    cdef list _spare

    cdef bint holds(self, dispatcher, device) except -1
    @cython.locals(grid=tuple, block=tuple, spare=tuple, checked=tuple)
    cdef bint launch(self, config, stream, list values) except -1
    cdef tuple _choices_of(self, dispatcher)


cdef class ShortWay:
    cdef object _dispatcher_class, _choose, _config_keyword
    cdef Contexts _contexts
    cdef Arguments _arguments
    cdef Reader _reader

    @cython.locals(call=Call, plan=Plan, plans=dict)
    cpdef Call launch(self, config, tuple arguments, stream)
    cdef _wait_for_producers(self, Call call, stream)
