"""What a view must keep alive, so that its memory is not reused while the GPU may touch it."""

from __future__ import annotations

from typing import Any

from bridges._clients.numba.pointers import Pointer
from bridges._clients.torch import routing
from bridges._cuda import api, captures, memory
from bridges._cuda.context import gpus
from bridges._engine.blocks import Owner
from bridges._engine.borrowed import Borrowed
from bridges._policy import borrowing

_LONGEST_CHAIN = 32


def keep(owner: Any, start: int, nbytes: int, kept_bytes: int) -> tuple[object, int]:
    """What to keep for a view of `nbytes` from `start`, and the device of that memory.

    `kept_bytes` is the size of all that `owner` keeps alive, where that is known.
    """
    if first := _first_owner(owner, start, start + nbytes):
        return first
    device = api.current_device()
    if not nbytes:
        return owner, device
    if routing.is_under_way() and routing.is_in_a_private_pool(start):
        # PyTorch counts the live tensors of such a pool, so we must not go on keeping one. In a
        # capture, that pool itself keeps the memory for the graph. Outside one, a size past the
        # hold limit has the tensor dropped with its view, behind a barrier.
        if captures.in_progress():
            return owner, device
        kept_bytes = gpus[device].total_bytes
    with gpus[device].current():
        where = memory.locate(start)
    # CUDA does not know a graph's own memory before the graph's first launch.
    device, host_visible = (device, True) if where is None else (where.device, where.host_visible)
    source = borrowing.source_for(device, host_visible)
    return Borrowed(source, owner, start, start + nbytes, max(nbytes, kept_bytes)), device


def keep_cupy(array: Any, start: int, nbytes: int) -> object:
    data = array.data
    if getattr(data.mem, "identity", "") == "Memory":  # It is device memory from a pool of CuPy's.
        source = borrowing.source_for(data.device_id, False)
        return Borrowed(source, array, start, start + nbytes, data.mem.size)
    return keep(array, start, nbytes, data.mem.size)[0]


def _first_owner(thing: Any, start: int, end: int) -> tuple[object, int] | None:
    """Follow a view of a view back to a block of ours, or to memory that is borrowed already.

    The end of either waits for a fence anyway. Keeping it, and not the views between, means that
    no chain of views can pile up.
    """
    for _ in range(_LONGEST_CHAIN):
        if isinstance(thing, Owner) and (block := thing.block):
            covers = block.ptr <= start and end <= block.ptr + block.nbytes
            return (thing, block.device) if covers else None
        if isinstance(thing, Borrowed):
            return (thing, thing.device) if thing.start <= start and end <= thing.end else None
        thing = _kept_by(thing)
        if thing is None:
            break
    return None


def _kept_by(thing: Any) -> Any:
    """The one object through which an array or a pointer of Numba's or CuPy's keeps its memory."""
    if isinstance(thing, Pointer):
        return thing.keeps
    kind = type(thing)
    if getattr(kind, "__cuda_ndarray__", False):
        return thing.gpu_data
    if kind.__name__ in ("MemoryPointer", "OwnedPointer") and kind.__module__.startswith("numba"):
        return None if thing.owner is thing else thing.owner
    if kind.__name__ == "ndarray" and kind.__module__ == "cupy":
        return getattr(thing.data.mem, "_owner", None)
    return None
