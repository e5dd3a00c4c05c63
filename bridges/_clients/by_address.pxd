cimport cython

from bridges._engine.blocks cimport Block
from bridges._policy.allocator cimport Allocator, Allocators


cdef class ByAddress:
    cdef object _allocators, _device, _library
    cdef dict _blocks, _dead

    @cython.locals(block=Block)
    cpdef allocate(self, nbytes, stream=*)
    @cython.locals(block=Block)
    cpdef deallocate(self, ptr, nbytes=*, stream=*)
    @cython.locals(allocators=Allocators)
    cdef Allocator _allocator(self)
