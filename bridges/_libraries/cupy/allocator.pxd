cimport cython

from bridges._pool.allocate cimport allocate
from bridges._pool.block cimport Block, own
from bridges._pool.device cimport DevicePool
from bridges._pool.fences cimport KnownStream
from bridges._pool.state cimport PoolState
from bridges._pool.streams cimport Streams


cdef class CupyAllocator:
    cdef PoolState _pool
    cdef object _memory_class, _pointer_class, _current_stream, _null_stream
    cdef list _hooks

    cpdef allocate(self, nbytes)
    @cython.locals(block=Block, pool=DevicePool, streams=Streams, home=KnownStream)
    cdef _allocate(self, nbytes)
