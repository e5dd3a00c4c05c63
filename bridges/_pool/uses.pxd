cimport cython

from bridges._pool.block cimport Block
from bridges._pool.fences cimport Fence, KnownStream
from bridges._pool.source cimport Region
from bridges._pool.streams cimport Streams

cdef int SEEN, CURRENT, ANYWHERE
cdef long long FLAG_BYTES
cdef Py_ssize_t _MANY
cdef object _this_thread

@cython.locals(block=Block, region=Region)
cpdef before_use(list blocks, Streams streams, KnownStream stream)
cpdef fix_last_owner(Block block)
cdef _follow_last_owner(Region region, Fence fence, Streams streams, KnownStream stream)
@cython.locals(block=Block, region=Region, fence=Fence)
cpdef Fence after_use(list blocks, Streams streams, KnownStream stream)
@cython.locals(region=Region)
cpdef expose(Block block, int reach)
@cython.locals(region=Region)
cpdef note_address_read(Block block)
@cython.locals(block=Block)
cpdef mark_in_call(list blocks, bint is_in_call)
@cython.locals(region=Region)
cpdef move_home(Block block, Streams streams, KnownStream stream)
cpdef begin_life(Region region, Streams streams, KnownStream home)
@cython.locals(home=KnownStream, uses=dict, has_seen_changes=cython.bint, is_alone=cython.bint)
cpdef end_life(Region region, Streams streams, Block block, bint is_safe)
cdef _add_keepers(Region region, Streams streams, Block block)
cdef _keep(Region region, list keepers)
@cython.locals(
    guesses=list, legacy=KnownStream, stream=KnownStream, fence=Fence,
    has_switched=cython.bint, is_current=cython.bint, is_likely=cython.bint,
)
cdef _add_guesses(Region region, Streams streams, KnownStream frees_on)
