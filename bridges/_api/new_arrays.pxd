cimport cython

from bridges._arrays.pointers cimport pointer_owning
from bridges._pool.block cimport Block
from bridges._api.loaded cimport Loaded
from bridges._arrays.numba_arrays cimport Arrays, Template
from bridges._pool.allocate cimport allocate
from bridges._pool.device cimport DevicePool
from bridges._pool.installed cimport Installed
from bridges._pool.state cimport PoolState

cdef Installed _installed
cdef Loaded _loaded


@cython.locals(arrays=Arrays, template=Template, state=PoolState, pool=DevicePool, block=Block)
cdef _device_array(shape, dtype, strides, order, stream)
