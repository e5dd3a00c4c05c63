cimport cython

from bridges._pool.captures cimport Captures
from bridges._pool.fences cimport Fence, KnownStream, Waits

cdef object _this_thread, _other_threads, _is_capturing, LEGACY


@cython.final
cdef class _Current:
    cdef object theirs, is_owner
    cdef KnownStream stream


@cython.final
cdef class Streams:
    cdef readonly object gpu
    cdef readonly Waits waits
    cdef readonly Captures captures
    cdef readonly KnownStream legacy, every
    cdef readonly long long clock
    cdef readonly dict current, overdue
    cdef public bint has_unsafe_frees
    cdef dict _active, _by_id
    cdef Py_ssize_t _weed_at
    cdef object _at_thread_end
    cdef set _asking
    cdef list _beginning

    @cython.locals(stream=KnownStream)
    cpdef KnownStream find(self, handle)
    @cython.locals(fence=Fence)
    cpdef Fence fence_after_use(self, KnownStream stream)
    cpdef list active(self)
    @cython.locals(before=_Current, stream=KnownStream)
    cpdef KnownStream follow(self, theirs, handle, is_owner)
    @cython.locals(current=_Current)
    cpdef before_destroying(self, handle)
    @cython.locals(current=_Current)
    cpdef KnownStream current_in(self, thread)
    cpdef bint is_legacy_current(self) except -1
    @cython.locals(before=_Current)
    cpdef _switch(self, thread, _Current after)
    cdef _leave(self, KnownStream stream, thread)
    cdef _stamp(self, KnownStream stream)
    cdef _activate(self, KnownStream stream)
    @cython.locals(current=_Current)
    cdef _look_again(self)
    cpdef bint is_legacy_idle(self) except -1
