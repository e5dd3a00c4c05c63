cimport cython

from bridges._pool.block cimport Block
from bridges._pool.device cimport DevicePool
from bridges._pool.fences cimport KnownStream
from bridges._pool.held cimport Held
from bridges._pool.source cimport Source
from bridges._pool.uses cimport expose, fix_last_owner

cdef object _LARGEST
cdef long long _BLOCKS_BETWEEN_POLLS, _SMALL

@cython.locals(block=Block)
cpdef Block allocate(DevicePool pool, nbytes, library, KnownStream home)
@cython.locals(block=Block, home=KnownStream)
cpdef Block allocate_exposed(DevicePool pool, nbytes, library, stream)
@cython.locals(least=cython.longlong, spare=cython.longlong)
cdef long long _most_for(DevicePool pool, long long nbytes)
@cython.locals(held=Held, source=Source, block=Block, is_large=cython.bint, is_due=cython.bint)
cdef Block _allocate_slowly(DevicePool pool, long long nbytes, library, KnownStream home)
@cython.locals(block=Block)
cdef Block _recover(DevicePool pool, nbytes, library, KnownStream home)
