cimport cython

from bridges._pool.held cimport Held
from bridges._pool.source cimport Region
from bridges._pool.streams cimport Streams
from bridges._pool.supply cimport Supply

cdef frozenset _KEEPERS


@cython.final
cdef class Surplus:
    cdef Held _held
    cdef Supply _supply
    cdef Streams _streams
    cdef long long _total_left
    cdef public long long large, for_keepers, owed, in_new_slabs
    cdef long long _owed_when_asked
    cdef object _card_bytes, _grown, _left, _left_elsewhere, _total, _idle, _slack, _gave_at, _reasons

    cdef handed_out(self, Region region)
    @cython.locals(is_keeper=cython.bint, is_much=cython.bint)
    cdef bint freed(self, Region region, library) except -1
