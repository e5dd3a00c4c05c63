cimport cython

from bridges._arrays.pointers cimport Pointer, block_of, hand_out
from bridges._api.loaded cimport Loaded
from bridges._arrays.numba_arrays cimport Arrays, Template
from bridges._pool.uses cimport fix_last_owner

cdef Loaded _loaded


@cython.locals(arrays=Arrays, template=Template)
cdef _to_numba(array, stream)
@cython.locals(pointer=Pointer)
cdef _to_cupy(array, stream)
