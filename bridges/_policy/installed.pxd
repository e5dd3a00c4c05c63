from bridges._policy.allocator cimport Allocators


cdef class Installed:
    cdef readonly object pool
    cdef readonly Allocators allocators
