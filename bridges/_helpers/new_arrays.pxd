cimport cython

from bridges._interop.pointers cimport pointer_owning
from bridges._engine.blocks cimport Block
from bridges._helpers.loaded cimport Loaded
from bridges._interop.numba_arrays cimport Arrays, Template
from bridges._policy.allocator cimport Allocators
from bridges._policy.installed cimport Installed

cdef Installed _installed
cdef Loaded _loaded


@cython.locals(arrays=Arrays, template=Template, allocators=Allocators, block=Block)
cdef _device_array(shape, dtype, strides, order, stream)
