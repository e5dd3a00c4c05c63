cimport cython

from bridges._pool.allocate cimport allocate
from bridges._pool.block cimport Block, Owner, own
from bridges._pool.device cimport DevicePool
from bridges._pool.state cimport PoolState
from bridges._pool.uses cimport move_home


cdef class ByAddress:
    cdef object _pool, _zero, _device, _library
    cdef dict _owners, _dead

    @cython.locals(block=Block, pool=DevicePool)
    cpdef allocate(self, nbytes, stream=*)
    @cython.locals(owner=Owner)
    cpdef deallocate(self, ptr, nbytes=*, stream=*)
    @cython.locals(pool=PoolState)
    cdef DevicePool _device_pool(self)


@cython.locals(pool=DevicePool)
cdef _free_on(Block block, stream, zero)
