cimport cython

from bridges._arrays.arguments cimport Arguments
from bridges._arrays.contexts cimport Contexts
from bridges._arrays.parameters cimport Call, Reader


cdef class Plan:
    cdef object twins

    cdef bint holds(self, dispatcher, device) except -1
    cdef bint launch(self, config, stream, Call call, tuple arguments) except -1


cdef class ShortWay:
    cdef Reader _reader
    cdef Contexts _contexts
    cdef Arguments _arguments
    cdef public object twins

    cdef dispatcher_of(self, config)
    cdef Plan plan_for(self, config, tuple arguments, device)
    cdef Call read(self, tuple arguments)
    @cython.locals(call=Call, plan=Plan, plans=dict)
    cdef Call launch(self, config, tuple arguments, stream)
    @cython.locals(call=Call, plan=Plan)
    cdef learn(self, config, tuple arguments)
    cdef _wait_for_producers(self, Call call, stream)
