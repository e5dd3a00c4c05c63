from bridges._interop.pointers cimport PointerMaker


cdef _allocate(PointerMaker maker, size)
