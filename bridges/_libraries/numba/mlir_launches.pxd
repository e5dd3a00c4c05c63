cimport cython

from bridges._arrays.arguments cimport Work
from bridges._libraries.numba.launches cimport Launches

cdef dict _modules


cdef class MlirLaunches(Launches):
    @cython.locals(work=Work)
    cdef _launch_mlirs(self, original, config, tuple given)
    @cython.locals(configs=dict)
    cdef _configure(self, original, dispatcher, key)


cdef _current_for(arguments)
cdef list _flat(arguments)
