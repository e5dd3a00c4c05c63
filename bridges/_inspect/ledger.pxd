cdef class Ledger:
    cdef public object reserved
    cdef readonly dict things
    cdef object _at_peak, _high_state, _on_change
    cdef dict _places
    cdef list _nbytes, _counts, _states
    cdef long long _live, _peak, _high, _recent_high
    cdef double _began, _last_at, _step_ends, _step_seconds
    cdef bint _rising

    cpdef add(self, thing, site, double at)
    cpdef remove(self, thing, double at)
    cdef _count(self, thing, nbytes, site)
    cdef _note_high(self)
