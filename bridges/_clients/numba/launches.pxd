cimport cython

from bridges._interop.arguments cimport Arguments
from bridges._interop.launch cimport ShortWay
from bridges._interop.parameters cimport Call


cdef class Launches:
    cdef readonly Arguments arguments
    cdef public ShortWay short_way
    cdef object _arrays

    @cython.locals(short_way=ShortWay, call=Call)
    cdef _launch(self, original, config, tuple given)
