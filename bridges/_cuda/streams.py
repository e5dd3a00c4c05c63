"""Streams of any library, reduced to their CUDA handles."""

from __future__ import annotations

from typing import Any

LEGACY, PER_THREAD = 1, 2


class Stream:
    """A handle, with whatever keeps it valid."""

    __slots__ = ("handle", "owner")

    def __init__(self, handle: int, owner: object = None) -> None:
        self.handle = handle
        self.owner = owner

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


DEFAULT = Stream(0)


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


def as_stream(stream: Any) -> Stream:
    return Stream(handle_of(stream), stream)
