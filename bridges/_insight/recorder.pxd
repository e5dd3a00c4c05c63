cimport cython

from bridges._engine.blocks cimport Block
from bridges._guarded cimport Guarded


cdef class Recorder(Guarded):
    cdef object _finder, _at_peak, _high_state, _reserved
    cdef dict _places, _blocks, _reserved_by_pool
    cdef list _nbytes, _counts, _states
    cdef long long _live, _peak, _high, _gauge_above
    cdef double _began, _last_at, _step_ends, _step_seconds, _gauge_due
    cdef bint _rising

    cpdef taken(self, Block block)
    @cython.locals(block=Block, now=double, is_new=bint)
    cpdef _apply(self, change)
    cdef _add(self, Block block, site)
    cpdef _repair(self)
    cdef _note_high(self)
