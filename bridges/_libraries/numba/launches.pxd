cimport cython

from bridges._arrays.arguments cimport Arguments, Work
from bridges._arrays.launch cimport ShortWay
from bridges._arrays.parameters cimport Call
from bridges._arrays.pointers cimport Pointer, block_of
from bridges._pool.uses cimport mark_in_call

cdef object _device_of, _ndarray


cdef class Launches:
    cdef readonly Arguments arguments
    cdef public ShortWay short_way
    cdef public object checked
    cdef object _arrays

    @cython.locals(work=Work)
    cdef _launch(self, original, config, tuple given)
    @cython.locals(short_way=ShortWay, call=Call)
    cdef _launch_for_all(self, original, config, tuple given)
    @cython.locals(short_way=ShortWay, call=Call)
    cdef bint _try_short_way(self, config, tuple given, stream) except -1
    @cython.locals(short_way=ShortWay, call=Call)
    cpdef bint launch_shortly(self, config, tuple given, stream) except -1
    @cython.locals(short_way=ShortWay)
    cdef _launch_by_numba(self, Work work, stream, original, config, given, passed)
    @cython.locals(work=Work)
    cdef _copy(self, original, tuple given, dict named)
    cdef _leave_to_numba(self, Work work, stream, call, tuple given, dict named)
