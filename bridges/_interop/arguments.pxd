cdef class Arguments:
    cdef public bint is_safe
    cdef object _hint_class, _pointer_classes, _built_in_class

    cpdef keep(self, argument, stream)
    cpdef keep_tensors(self, list arguments, device, stream)
    cpdef keep_pointer(self, pointer, stream)
    cpdef keep_range(self, array, start, nbytes, stream)
