cimport cython

from bridges._arrays.launch cimport Plan, ShortWay
from bridges._arrays.parameters cimport Call

cdef object _values_of, _gpus


cdef class NumbaPlan(Plan):
    cdef object _kernel, _function, _handle, _pack_into, _count, _gpu
    cdef object _first_overload, _can_compile
    cdef Py_ssize_t _count_of_overloads
    cdef dict _functions
    cdef tuple _checked
    cdef list _spare

    cdef bint holds(self, dispatcher, device) except -1
    @cython.locals(grid=tuple, block=tuple, spare=tuple, checked=tuple)
    cdef bint launch(self, config, stream, Call call, tuple arguments) except -1


cdef class NumbaWay(ShortWay):
    cdef object _dispatcher_class, _choose, _config_keyword

    cdef dispatcher_of(self, config)
    cdef Plan plan_for(self, config, tuple arguments, device)
