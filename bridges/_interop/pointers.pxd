cimport cython

from bridges._engine.blocks cimport Block, Owner
from bridges._policy.allocator cimport Allocators


cdef class Pointer(Owner):
    cdef readonly object ptr, keeps
    cdef public long long size
    cdef readonly int device_id


@cython.locals(pointer=Pointer)
cpdef Pointer pointer_to(type kind, ptr, long long size, int device, keeps)
@cython.locals(pointer=Pointer)
cpdef Pointer pointer_owning(type kind, Block block)


cdef class PointerMaker:
    cdef type _kind
    cdef object _library, _device
    cdef Allocators _allocators

    @cython.locals(block=Block)
    cpdef Pointer allocate(self, size)
