from bridges._pool.state cimport PoolState


cdef class Installed:
    cdef public PoolState pool
