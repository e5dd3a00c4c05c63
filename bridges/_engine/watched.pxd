cdef class Watched:
    cdef dict _weakly
    cdef object _counted

    cpdef bint is_empty(self)
    cpdef bint has(self, key)
    cpdef add(self, key, array, entry)
    cpdef count(self, key)
    cpdef count_some(self)
