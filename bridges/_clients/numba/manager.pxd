from bridges._clients.numba.pointers cimport PointerMaker


cdef _allocate(PointerMaker maker, size)
