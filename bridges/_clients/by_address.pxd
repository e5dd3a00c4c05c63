cimport cython

from bridges._engine.blocks cimport Block, own
from bridges._policy.allocator cimport Allocator, Allocators


cdef class ByAddress:
    cdef object _allocators, _device, _library
    cdef dict _owners, _dead

    @cython.locals(block=Block)
    cpdef allocate(self, nbytes, stream=*)
    cpdef deallocate(self, ptr, nbytes=*, stream=*)
    @cython.locals(allocators=Allocators)
    cdef Allocator _allocator(self)
