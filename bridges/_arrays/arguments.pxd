cimport cython

from bridges._arrays.pointers cimport Pointer, block_of
from bridges._pool.fences cimport Fence, KnownStream
from bridges._pool.streams cimport Streams
from bridges._pool.uses cimport after_use, before_use

cdef object _streams_of


@cython.freelist(2)
cdef class Work:
    cdef readonly object device
    cdef readonly list blocks, tensors
    cdef public list others, loans
    cdef readonly Streams streams
    cdef readonly KnownStream stream
    cdef public object follower

    cdef start(self, device)


@cython.final
cdef class Arguments:
    cdef public bint is_safe
    cdef object _zero, _hint_class, _pointer_classes, _built_in_class

    @cython.locals(streams=Streams, stream=KnownStream)
    cpdef before(self, Work work, handle)
    @cython.locals(streams=Streams, stream=KnownStream, fence=Fence)
    cpdef after(self, Work work)
    cdef _add(self, Work work, argument)
    cdef _add_array(self, Work work, array, bint may_record)
    cdef _add_pointer(self, Work work, pointer)
    cdef _add_range(self, Work work, array, start, nbytes, bint may_record)
