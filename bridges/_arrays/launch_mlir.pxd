from bridges._arrays.launch cimport Plan, ShortWay
from bridges._arrays.parameters cimport Call
from bridges._pool.uses cimport mark_in_call


cdef class MlirPlan(Plan):
    cdef object _launcher_of_all, _token
    cdef tuple _choices
    cdef bint _needs_converting

    cdef bint holds(self, dispatcher, device) except -1
    cdef bint launch(self, config, stream, Call call, tuple arguments) except -1


cdef class MlirWay(ShortWay):
    cdef object _typeof, _planners, _settings

    cdef dispatcher_of(self, config)
    cdef Plan plan_for(self, config, tuple arguments, device)
    cdef _wait_for_producers(self, Call call, stream)
