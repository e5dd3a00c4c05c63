from bridges._arrays.pointers cimport PointerMaker


cdef _allocate(PointerMaker maker, size)
