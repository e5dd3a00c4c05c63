"""GPU memory by integer address.

Device memory comes from the installed pool, or from the driver when there is none. A failure
raises. `stream=None` is CuPy's current stream where CuPy is imported, else the default stream.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from bridges._api.install import active_state
from bridges._base.sizes import address, whole
from bridges._cuda import api, memory
from bridges._cuda.context import Gpu, gpus
from bridges._cuda.streams import LEGACY, Stream, as_stream
from bridges._libraries import session
from bridges._pool import bounds, figures, uses
from bridges._pool.allocate import allocate_exposed
from bridges._pool.block import Block
from bridges._pool.pinned import pinned
from bridges._pool.streams import is_any_capturing, streams_here

__all__ = [
    "free",
    "free_async",
    "free_host",
    "malloc",
    "malloc_async",
    "malloc_host",
    "memcpy",
    "memcpy_async",
    "memcpy_peer",
    "memcpy_peer_async",
    "memory_info",
    "memset",
    "memset_async",
]

_LIBRARY = "bridges.memory"
_on_device: dict[int, Block] = {}
_on_host: dict[int, Block] = {}


class _MemoryInfo(NamedTuple):
    free: int
    total: int


def memory_info() -> _MemoryInfo:
    """`(free, total)` bytes of the current device. What the pool has idle counts as free."""
    pool = active_state().on(api.current_device())
    return _MemoryInfo(figures.available_bytes(pool), pool.card_bytes)


def malloc(nbytes: int) -> int:
    """Allocate device memory. Even zero bytes get an address of their own."""
    return malloc_async(nbytes, 0)


def malloc_async(nbytes: int, stream: Any = None) -> int:
    """Allocate device memory for use on `stream`. With stream safety on, any stream will do."""
    nbytes, stream = whole(nbytes, "nbytes"), _stream(stream)
    block = allocate_exposed(active_state().here(), nbytes or 1, _LIBRARY, stream)
    _on_device[block.ptr] = block
    return block.ptr


def free(ptr: int) -> None:
    """Free memory from `malloc` or `malloc_async`. It is not reused while the GPU may touch it."""
    free_async(ptr, 0)


def free_async(ptr: int, stream: Any = None) -> None:
    """Free memory once the work now on `stream` is done; with stream safety on, on every stream."""
    ptr, stream = address(ptr, "ptr"), _stream(stream)
    block = _pop(_on_device, ptr, "malloc", "free_host" if ptr in _on_host else None)
    if not block._pool.held.is_safe:
        streams = block._pool.streams
        uses.move_home(block, streams, streams.find(stream.handle))
    block._drop()


def malloc_host(nbytes: int) -> int:
    """Allocate pinned host memory, from a cache of 256 MiB that `bridges.trim()` empties."""
    nbytes = whole(nbytes, "nbytes")
    active_state()  # This starts the watch for graph captures.
    block = allocate_exposed(pinned.here(), nbytes or 1, _LIBRARY, None)
    _on_host[block.ptr] = block
    return block.ptr


def free_host(ptr: int) -> None:
    """Free memory from `malloc_host`. It is reused only after the GPU has finished with it."""
    ptr = address(ptr, "ptr")
    _pop(_on_host, ptr, "malloc_host", "free" if ptr in _on_device else None).release()


def memset(ptr: int, value: int, nbytes: int) -> None:
    """Set `nbytes` bytes to `value` (0 to 255), and wait until that is done."""
    memset_async(ptr, value, nbytes)
    _wait()


def memset_async(ptr: int, value: int, nbytes: int, stream: Any = None) -> None:
    """Queue `memset` on `stream`."""
    value, nbytes = whole(value, "value", 255), whole(nbytes, "nbytes")
    handle = _stream(stream).handle
    with _current_gpu().current():
        ptr, where = _checked(ptr, nbytes, "the fill's destination")
        if nbytes and where is None and not is_any_capturing():
            raise ValueError(f"{ptr:#x} is neither GPU memory nor pinned memory")
        if nbytes:
            with _using(handle, ptr):
                memory.fill(ptr, value, nbytes, handle)


def memcpy(dst: int, src: int, nbytes: int) -> None:
    """Copy between any two of device, pinned and ordinary memory, and wait until that is done."""
    memcpy_async(dst, src, nbytes)
    _wait()


def memcpy_async(dst: int, src: int, nbytes: int, stream: Any = None) -> None:
    """Queue `memcpy` on `stream`. With ordinary host memory, CUDA may wait all the same."""
    nbytes, handle = whole(nbytes, "nbytes"), _stream(stream).handle
    with _current_gpu().current():
        dst, _ = _checked(dst, nbytes, "the copy's destination")
        src, _ = _checked(src, nbytes, "the copy's source")
        if nbytes:
            with _using(handle, dst, src):
                memory.copy(dst, src, nbytes, handle)


def memcpy_peer(dst: int, dst_device: int, src: int, src_device: int, nbytes: int) -> None:
    """Copy from one device to another, and wait until that is done."""
    memcpy_peer_async(dst, dst_device, src, src_device, nbytes)
    _wait()


def memcpy_peer_async(
    dst: int, dst_device: int, src: int, src_device: int, nbytes: int, stream: Any = None
) -> None:
    """Queue `memcpy_peer` on `stream`, which belongs to the current device."""
    nbytes, handle = whole(nbytes, "nbytes"), _stream(stream).handle
    dst_device, src_device = api.checked_device(dst_device), api.checked_device(src_device)
    with _current_gpu().current():
        dst = _checked_on(dst_device, dst, nbytes, "the copy's destination")
        src = _checked_on(src_device, src, nbytes, "the copy's source")
        if nbytes:
            with _using(handle, dst, src):
                memory.copy_peer(dst, dst_device, src, src_device, nbytes, handle)


def _current_gpu() -> Gpu:
    session.watch()  # Even with no pool, we must hear when a reset destroys our streams.
    return gpus[api.current_device()]


def _stream(stream: Any) -> Stream:
    if stream is None and (cupy := sys.modules.get("cupy")):
        api.start()
        stream = cupy.cuda.get_current_stream()
    known = as_stream(stream)
    return known if known.handle else Stream(LEGACY)


@contextlib.contextmanager
def _using(handle: int, *addresses: int) -> Iterator[None]:
    """Note the stream on the blocks at these addresses, as a copy of Numba's would."""
    blocks = [block for ptr in addresses if (block := bounds.block_around(ptr)) is not None]
    streams = streams_here()
    stream = streams.find(handle)
    uses.before_use(blocks, streams, stream)
    yield
    uses.after_use(blocks, streams, stream)


def _wait() -> None:
    gpu = _current_gpu()
    with gpu.current():
        gpu.synchronize(_stream(None).handle)


def _pop(table: dict[int, Block], ptr: int, source: str, instead: str | None) -> Block:
    entry = table.pop(ptr, None)
    if entry is None:
        cause = f"use {instead}()" if instead else "it was freed already, or came from elsewhere"
        raise ValueError(f"{ptr:#x} is not a live address from {source}(): {cause}")
    return entry


def _checked(ptr: int, nbytes: int, what: str) -> tuple[int, memory.Location | None]:
    ptr = address(ptr, what)
    if not nbytes:
        return ptr, None
    if not ptr:
        raise ValueError(f"{what} is a null pointer")
    where = memory.locate(ptr)
    if where is not None:
        bounds.check(ptr, nbytes, where, what)
    elif not (is_any_capturing() or _is_mapped(ptr)):  # A graph's memory comes later.
        raise ValueError(f"{what}, {ptr:#x}, is not memory: it was freed, or never allocated")
    return ptr, where


def _checked_on(device: int, ptr: int, nbytes: int, what: str) -> int:
    ptr, where = _checked(ptr, nbytes, what)
    if nbytes and (where is None or where.device != device):
        raise ValueError(f"{what}, {ptr:#x}, is not memory of GPU {device}")
    return ptr


def _is_mapped(ptr: int) -> bool:
    """Whether the host can read `ptr`. CUDA would crash on an address that nobody knows."""
    reader, writer = os.pipe()
    try:
        return os.write(writer, (ctypes.c_char * 1).from_address(ptr)) == 1
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)
