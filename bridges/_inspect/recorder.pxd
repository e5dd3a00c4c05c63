cimport cython

from bridges._pool.block cimport Block
from bridges._base.guarded cimport Guarded
from bridges._inspect.ledger cimport Ledger

cdef list _meters


cdef class Recorder(Guarded):
    cdef object _finder, _reserved, _reserved_in_ledger, _jax, _in_jax
    cdef Ledger _ledger
    cdef dict _reserved_by_pool
    cdef list _waiting
    cdef long long _tensor_bytes, _gauge_above, _native, _native_left_out, _peak_with_native
    cdef double _gauge_due, _jax_read_at, _native_read_at
    cdef bint _with_earlier

    cpdef taken(self, Block block)
    @cython.locals(block=Block, now=double)
    cpdef _apply(self, change)
    cdef _add_or_remove_tensor(self, tensor, is_new, double at)
    cdef _set_reserved(self)
    cpdef _repair(self)
