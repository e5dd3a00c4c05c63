"""Knowing when PyTorch routes allocations to a private pool, and which memory is in such pools.

It does so in a graph capture, inside `use_mem_pool`, and in the warm-up of `reduce-overhead`. Its
checks expect only tensors in such a pool, so no block of ours may land there.
"""

from __future__ import annotations

import functools
import sys

_GRAPH_TREES = "torch._inductor.cudagraph_trees"

# For each routing, in any thread: its device, and its pool or graph. `private_pools` keeps this.
under_way: list[tuple[int, object]] = []


def is_under_way(device: int) -> bool:
    return bool(under_way) and any([each == device for each, _ in under_way.copy()])


def belongs_to_a_graph(ptr: int, is_capturing: bool) -> bool:
    """Whether a tensor is in the pool of one of PyTorch's graphs, and so PyTorch's to manage.

    `reduce-overhead` hands out such memory again by its own plan. That plan fails if we keep one of
    its tensors alive, or have its allocator wait for another stream.
    """
    if not (is_capturing or _GRAPH_TREES in sys.modules):
        return False
    if is_capturing or under_way:
        private_slabs.cache_clear()
    return any([ptr in slab for slab in private_slabs()])


@functools.cache
def private_slabs() -> list[range]:
    """Reading them is slow, so the answer stands until a routing ends or the cache is emptied."""
    torch = sys.modules["torch"]
    if torch.cuda.get_allocator_backend() != "native":
        return []
    slabs = [slab for slab in torch.cuda.memory_snapshot() if any(slab.get("segment_pool_id", ()))]
    return [range(slab["address"], slab["address"] + slab["total_size"]) for slab in slabs]
