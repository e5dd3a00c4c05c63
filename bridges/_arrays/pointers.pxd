cimport cython

from bridges._pool.allocate cimport allocate
from bridges._pool.block cimport Block, Owner
from bridges._pool.state cimport PoolState
from bridges._pool.uses cimport note_address_read


cdef class Pointer(Owner):
    cdef readonly object ptr, keeps
    cdef public object _owner
    cdef public long long size
    cdef readonly int device_id
    cdef public Block within
    cdef public Pointer parent
    cdef public Py_ssize_t refct


@cython.locals(pointer=Pointer)
cpdef Pointer pointer_to(type kind, ptr, long long size, int device, keeps)
@cython.locals(pointer=Pointer)
cpdef Pointer pointer_owning(type kind, Block block, int device)
@cython.locals(pointer=Pointer, owner=Owner)
cpdef Block block_of(keeper)
@cython.locals(part=Pointer)
cpdef Pointer part_of(Pointer whole, offset, size)
cpdef hand_out(Pointer pointer)


cdef class PointerMaker:
    cdef type _kind
    cdef object _library, _device
    cdef PoolState _pool

    @cython.locals(block=Block)
    cpdef Pointer allocate(self, size)
