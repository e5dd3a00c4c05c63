from bridges._guarded cimport Guarded


cdef class Period:
    cdef readonly long long number
    cdef readonly tuple captures


cdef class Timeline(Guarded):
    cdef public Period period
    cdef tuple _ours_ended

    cpdef Period now(self)
    cpdef graph_that_needs(self, Period born, Period died)
    cpdef _apply(self, change)
