"""Knowing when PyTorch routes allocations to a private pool.

It does so in a graph capture, inside `use_mem_pool`, and in the warm-up of `reduce-overhead`. A
block of ours must not land in such a pool, whose checks expect only tensors there.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from bridges._clients import patches
from bridges._cuda import captures
from bridges._engine.pausing import pause

_BEGIN, _END = "_cuda_beginAllocate", "_cuda_endAllocateToPool"

_under_way: list[object] = []  # One entry for each routing, in any thread and on any device.


def is_under_way() -> bool:
    """Any capture counts, since PyTorch asks each allocation's stream whether it is capturing."""
    return bool(_under_way) or captures.in_progress()


def is_in_a_private_pool(ptr: int) -> bool:
    """This is slow, and is meant only for while routing is under way."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return False
    if torch.cuda.get_allocator_backend() != "native":
        return False
    return any(
        0 <= ptr - slab["address"] < slab["total_size"] and any(slab.get("segment_pool_id", ()))
        for slab in torch.cuda.memory_snapshot()
    )


def watch() -> None:
    """These calls have no hook. `torch.cuda.memory` keeps its own references to them."""
    compiled, memory = sys.modules["torch"]._C, sys.modules["torch.cuda.memory"]
    beginnings = [name for name in dir(compiled) if name.startswith(_BEGIN)]
    if not beginnings:
        raise AttributeError(f"torch._C has no {_BEGIN}...")
    for module in (compiled, memory):
        for name in (_END, *beginnings):
            if module is compiled or hasattr(module, name):
                patches.wrap(module, name, _end if name == _END else _begin)


def _begin(original: Callable[..., Any], device: int, pool: object, *args: Any) -> Any:
    with pause():  # This lets an allocation or a trim of ours that is under way finish.
        result = original(device, pool, *args)
        _under_way.append((device, pool))
    return result


def _end(original: Callable[..., Any], device: int, pool: object, *args: Any) -> Any:
    try:
        return original(device, pool, *args)
    finally:
        if (device, pool) in _under_way:
            _under_way.remove((device, pool))
