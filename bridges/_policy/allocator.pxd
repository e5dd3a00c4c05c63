cimport cython

from bridges._cuda.captures cimport Timeline
from bridges._engine.blocks cimport Block
from bridges._engine.engine cimport Engine

cdef Timeline _timeline
cdef object _LARGEST


cdef class Allocator:
    cdef readonly object pool
    cdef readonly Engine engine
    cdef object _growth

    @cython.locals(block=Block)
    cpdef Block take(self, nbytes, library, stream=*)
    cdef Block _take_in_capture(self, nbytes, library, stream)
    @cython.locals(engine=Engine, block=Block)
    cdef Block _take_new(self, nbytes, library, stream)
    cdef bint _sizes_are_creeping_up(self, long long nbytes)
    cdef _keep_trying(self, nbytes, library, attempt, tuple arguments)


cdef class Allocators:
    cdef readonly dict by_device
    cdef object _open_device
    cdef Allocator _only
    cdef object __weakref__

    @cython.locals(allocator=Allocator)
    cpdef Allocator on(self, device)
    @cython.locals(allocator=Allocator)
    cpdef Allocator here(self)
