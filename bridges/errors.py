"""The errors that bridges raises. Bad arguments raise plain TypeError or ValueError."""

from __future__ import annotations

import copyreg
import functools
import sys
from typing import Any

__all__ = ["BridgesError", "CheckError", "OutOfMemoryError"]


class BridgesError(Exception):
    """Base of every error of ours. Each is also the built-in that callers expect."""


class MissingPackageError(BridgesError, ImportError):
    """A package that the call needs is not installed."""


class StateError(BridgesError, RuntimeError):
    """The call is well formed, but cannot be met as things stand."""


class DriverError(StateError):
    """A CUDA driver call failed with `status`."""

    status: int = 0


class CheckError(BridgesError, RuntimeError):
    """The checking mode has found a write outside an array, or after its free."""


class OutOfMemoryError(BridgesError, MemoryError):
    """An allocation failed, and recovery could not make room.

    Raised into CuPy, Numba or Warp, it is also that library's own error. `cause` is "limit",
    "fragmentation", "paused" or "card". A figure that is not known is None.
    """

    nbytes: int | None = None
    live_bytes: int | None = None
    held_bytes: int | None = None
    reserved_bytes: int | None = None
    limit_bytes: int | None = None
    card_free_bytes: int | None = None
    cause: str | None = None
    _library = ""

    # These three come ahead of the other library's, which expect arguments of their own.
    def __init__(self, *args: object) -> None:
        self.args = args

    def __str__(self) -> str:
        return Exception.__str__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return out_of_memory, (self._library, str(self)), vars(self)


_LIBRARY_ERRORS = {
    "cupy": ("cupy.cuda.memory", "OutOfMemoryError"),
    "numba": ("numba.cuda.cudadrv.driver", "CudaAPIError"),
    "numba-cuda-mlir": ("numba_cuda_mlir.numba_cuda.cudadrv.driver", "CudaAPIError"),
    "warp": ("builtins", "RuntimeError"),
}


class _MadeAtRunTime(type):
    """Such a class cannot be pickled by name. PyTorch's workers send the class of an error."""

    _library: str


def out_of_memory(library: str, message: str) -> OutOfMemoryError:
    """Make the error that `library`'s users already catch, if this process has that library."""
    error = _class_for(library)(message)
    error._library = library
    return error


def _class_for(library: str) -> type[OutOfMemoryError]:
    module_name, class_name = _LIBRARY_ERRORS.get(library, ("", ""))
    theirs = getattr(sys.modules.get(module_name), class_name, None)
    return _also(theirs, library) if theirs else OutOfMemoryError


@functools.cache
def _also(theirs: type, library: str) -> Any:
    members: dict[str, Any] = {"__module__": __name__, "_library": library}
    if theirs.__name__ == "CudaAPIError":
        results = sys.modules[_LIBRARY_ERRORS[library][0]].binding.CUresult
        members.update(code=results.CUDA_ERROR_OUT_OF_MEMORY, msg=functools.cached_property(str))
    return _MadeAtRunTime("OutOfMemoryError", (OutOfMemoryError, theirs), members)


def _reduce_class(kind: _MadeAtRunTime) -> Any:
    return _class_for, (kind._library,)


copyreg.pickle(_MadeAtRunTime, _reduce_class)
