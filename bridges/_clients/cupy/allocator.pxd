cimport cython

from bridges._engine.blocks cimport Block, own
from bridges._policy.allocator cimport Allocators


cdef class CupyAllocator:
    cdef Allocators _allocators
    cdef object _memory_class, _pointer_class
    cdef list _hooks

    cpdef allocate(self, nbytes)
    @cython.locals(block=Block)
    cdef _allocate(self, nbytes)
