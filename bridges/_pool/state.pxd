cimport cython

from bridges._pool.device cimport DevicePool


@cython.final
cdef class PoolState:
    cdef public object name, own, home, kind, is_named
    cdef readonly object users_pool, options, allocations, callbacks, listeners
    cdef object _opening, __weakref__
    cdef dict _devices
    cdef DevicePool _only

    @cython.locals(pool=DevicePool)
    cpdef DevicePool here(self)
    @cython.locals(pool=DevicePool)
    cpdef DevicePool on(self, device)
    cpdef DevicePool if_open(self, device)
