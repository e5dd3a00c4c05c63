"""The driver's functions that the hot path calls, with plain integers for handles and statuses.

Each takes and returns what its namesake in `cuda.bindings.driver` does, and calls the same C
function of cuda-bindings. The Python objects that those make cost more than the driver's own work.
They too let go of the GIL, since any call may wait for a lock in the driver.
"""

from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer

from cuda.bindings import cydriver

# With the status 500, these may have raised an exception.
ctypedef int (*GetContext)(size_t *) except? 500 nogil
ctypedef int (*ExchangeMode)(int *) except? 500 nogil
ctypedef int (*AskStream)(size_t, int *) except? 500 nogil
ctypedef unsigned int Size
ctypedef int (*Launch)(
    size_t, Size, Size, Size, Size, Size, Size, Size, size_t, size_t, size_t
) except? 500 nogil


cdef void *_find(name) except NULL:
    capsule = cydriver.__pyx_capi__[name]
    return PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))


cdef GetContext _get_context = <GetContext>_find("cuCtxGetCurrent")
cdef ExchangeMode _exchange_mode = <ExchangeMode>_find("cuThreadExchangeStreamCaptureMode")
cdef AskStream _is_capturing = <AskStream>_find("cuStreamIsCapturing")
cdef Launch _launch = <Launch>_find("cuLaunchKernel")


def cuCtxGetCurrent():
    cdef size_t context = 0
    cdef int status
    with nogil:
        status = _get_context(&context)
    return status, context


def cuThreadExchangeStreamCaptureMode(int mode):
    cdef int status
    with nogil:
        status = _exchange_mode(&mode)
    return status, None if status else mode


def cuStreamIsCapturing(size_t stream):
    cdef int status, state = 0
    with nogil:
        status = _is_capturing(stream, &state)
    return status, state


def cuLaunchKernel(
    size_t function, Size x, Size y, Size z, Size width, Size height, Size depth, Size shared,
    size_t stream, size_t values, size_t extra,
):
    cdef int status
    with nogil:
        status = _launch(function, x, y, z, width, height, depth, shared, stream, values, extra)
    return (status,)
