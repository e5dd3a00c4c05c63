cimport cython

from bridges._cuda.captures cimport Timeline
from bridges._engine.blocks cimport Block
from bridges._engine.engine cimport Engine
from bridges._engine.source cimport Region, Source

cdef Timeline _timeline


cdef class BorrowedSource(Source):
    cdef public Engine engine
    cdef public bint may_count
    cdef list never_dropped


cdef class Borrowed:
    cdef readonly object array, buffer, base
    cdef public object viewed, start, end
    cdef BorrowedSource _source
    cdef Block _block

    @cython.locals(region=Region)
    cdef bint _may_watch(self, Engine engine)
    cdef _watch(self, Engine engine)
