"""Streams of any library, reduced to their CUDA handles."""

from __future__ import annotations

import os
from typing import Any

from bridges._cuda.api import call

# We name the default stream by 1, since cuda-bindings can be told to read 0 as the per-thread one.
LEGACY, PER_THREAD = 1, 2


class Stream:
    """A handle, with whatever keeps it valid."""

    __slots__ = ("handle", "owner")

    def __init__(self, handle: int, owner: object = None) -> None:
        self.handle = handle
        self.owner = owner

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def handle_of(stream: Any) -> int:
    """The handle of a stream, or 0 for None."""
    if stream is None:
        return 0
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if hasattr(stream, "cuda_stream"):  # PyTorch
        return int(stream.cuda_stream)
    if hasattr(stream, "launch_host_func") and hasattr(stream, "ptr"):  # CuPy 13
        return int(stream.ptr)
    is_integer = hasattr(stream, "__index__") and not isinstance(stream, bool)
    if not (is_integer or type(stream).__name__ in ("CUstream", "cudaStream_t")):
        raise TypeError(
            "a stream is a CuPy, Numba, RMM or PyTorch stream, an object with __cuda_stream__, "
            f"or an integer handle, not {stream!r}"
        )
    handle = int(stream)
    # The driver dereferences a handle unchecked, so refuse what cannot be an address.
    if not (0 <= handle <= PER_THREAD or (1 << 16 <= handle < 1 << 63 and handle % 8 == 0)):
        raise ValueError(f"{handle} is not a CUDA stream handle")
    return handle


def meaning_of_zero() -> int:
    """The stream that the handle 0 stands for in cuda-bindings, and so in Numba and cuda.core."""
    is_per_thread = os.environ.get("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM", "0") != "0"
    return PER_THREAD if is_per_thread else LEGACY


def as_stream(stream: Any) -> Stream:
    return Stream(handle_of(stream), stream)


def id_of(handle: int) -> int:
    """This tells apart streams that had the same handle. Asking it breaks that stream's capture."""
    return int(call("cuStreamGetId", handle))
