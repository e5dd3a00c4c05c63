from bridges._engine.blocks cimport Block
from bridges._engine.engine cimport Engine
from bridges._engine.source cimport Region, Source


cdef class BorrowedSource(Source):
    cdef public Engine engine
    cdef list never_dropped


cdef class Borrowed:
    cdef readonly object owner, start, end
    cdef BorrowedSource _source
    cdef Block _block
