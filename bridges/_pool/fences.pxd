cimport cython

cdef class KnownStream


@cython.final
cdef class Waits:
    cdef readonly object gpu
    cdef public long long era, finished_era
    cdef double _resting_until, _impatient_until


@cython.final
cdef class Fence:
    cdef readonly KnownStream stream
    cdef readonly object gpu, event
    cdef long long _era
    cdef bint _has_passed

    cpdef bint was_waited_for(self)
    cpdef bint is_known_to_have_passed(self)
    cpdef bint has_passed(self) except -1
    cpdef bint record(self) except -1
    cpdef hold_back(self, handle)


@cython.final
cdef class KnownStream:
    cdef readonly Waits waits
    cdef readonly object handle, number
    cdef public object owner, capture
    cdef readonly set threads
    cdef public long long switched_at
    cdef public Fence last
    cdef Fence _next

    @cython.locals(fence=Fence)
    cpdef Fence next_fence(self)
    cdef bint is_kept(self)
    cdef bint may_be_touched(self) except -1
    cpdef record(self, Fence fence, bint is_in_use_here)
