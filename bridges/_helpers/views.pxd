cimport cython

from bridges._interop.pointers cimport Pointer, hand_out
from bridges._helpers.loaded cimport Loaded
from bridges._interop.numba_arrays cimport Arrays, Template

cdef Loaded _loaded


@cython.locals(arrays=Arrays, template=Template)
cdef _to_numba(array, stream)
@cython.locals(pointer=Pointer)
cdef _to_cupy(array, stream)
