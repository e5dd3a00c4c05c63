"""Knowing when PyTorch routes allocations to a private pool.

It does so in a graph capture, inside `use_mem_pool`, and in the warm-up of `reduce-overhead`. Its
checks expect only tensors in such a pool, and count those that are alive. So no block of ours may
land there, and we must not go on keeping one of its tensors.
"""

from __future__ import annotations

import sys

from bridges._cuda import captures

# One entry for each routing, in any thread and on any device. PyTorch's client keeps this.
under_way: list[object] = []


def is_under_way() -> bool:
    """Any capture counts, since PyTorch asks each allocation's stream whether it is capturing."""
    return bool(under_way) or captures.in_progress()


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
