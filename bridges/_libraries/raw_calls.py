"""CUDA's own functions for IPC and for destroying a stream, which we must hear of."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from bridges._cuda import api, memory
from bridges._libraries import patches
from bridges._pool import bounds
from bridges._pool.streams import streams_of
from bridges.errors import BridgesError, StateError

# For each module: its function that makes an IPC handle, and the one that destroys a stream.
_NAMES = {
    "cuda.bindings.driver": ("cuIpcGetMemHandle", "cuStreamDestroy"),
    "cuda.bindings.runtime": ("cudaIpcGetMemHandle", "cudaStreamDestroy"),
    "cupy_backends.cuda.api.runtime": ("ipcGetMemHandle", "streamDestroy"),
    "cupy.cuda.runtime": ("ipcGetMemHandle", "streamDestroy"),
}

_exported: dict[int, int] = {}  # Each address that a handle was made from, with its slab's id.
_opened = 0  # How many handles of other processes are open.


def has_shared_memory() -> bool:
    """Whether memory that is still allocated may be in use by another process, or the reverse."""
    return bool(_opened) or any(memory.slab_id(p) == slab for p, slab in list(_exported.items()))


def note_shared(ptr: int) -> None:
    with contextlib.suppress(BridgesError):  # The caller will meet a broken driver by itself.
        api.start()
        if slab := memory.slab_id(ptr):
            _exported[ptr] = slab


def watch() -> None:
    for module, names in _NAMES.items():
        wrapt.register_post_import_hook(functools.partial(_patch, names), module)


def _patch(names: tuple[str, str], module: ModuleType) -> None:
    for name, check in zip(names, (_check_ipc_address, _let_go_of_stream), strict=True):
        if hasattr(module, name):
            patches.wrap(module, name, functools.partial(_call_after, check))
    for verb, step in (("Open", 1), ("Close", -1)):
        if hasattr(module, name := names[0].replace("Get", verb)):
            patches.wrap(module, name, functools.partial(_count_opened, step))


def _count_opened(step: int, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """cuda-bindings returns a status, where CuPy raises."""
    global _opened
    result = original(*args, **kwargs)
    if not (isinstance(result, tuple) and result[0]):
        _opened = max(0, _opened + step)
    return result


def _call_after(
    check: Callable[[int], None], original: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    for argument in (*args, *kwargs.values()):
        if hasattr(argument, "__int__"):  # The function has an error of its own for the rest.
            check(int(argument))
    return original(*args, **kwargs)


def _check_ipc_address(ptr: int) -> None:
    """A handle opens at the start of its slab, whatever address it was made from."""
    block = bounds.block_around(ptr)
    where = None if block is None else memory.locate(block.ptr)
    if block is not None and where is not None and where.exportable and where.start != block.ptr:
        raise StateError(
            f"an IPC handle for {ptr:#x} would open at another array, because the pool has cut "
            f"this one from a slab. Make the handle from the slab's start, {where.start:#x}, "
            f"and send the offset, {ptr - where.start:,}, with it, as Numba's get_ipc_handle() "
            'does. Or use install("direct"), which gives each array a slab of its own.'
        )
    note_shared(ptr)


def _let_go_of_stream(handle: int) -> None:
    for streams in list(streams_of.values()):
        streams.before_destroying(handle)
