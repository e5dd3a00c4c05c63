"""Kernels that call `np.empty` and the like, through Numba's in-kernel runtime (NRT).

That memory comes from the device heap, which CUDA sets aside. No pool supplies or limits it.
"""

from __future__ import annotations

from bridges._arrays import numbas
from bridges._base.sizes import in_bytes, parse_size, pretty
from bridges._cuda import api
from bridges._cuda.context import gpus
from bridges._libraries import session
from bridges._libraries.numba import heap
from bridges._reports.snapshot import HeapStats
from bridges.errors import StateError, out_of_memory

__all__ = ["enable", "stats"]


def enable(heap_size: int | str | None = None) -> None:
    """Turn on the runtime and its counters, for kernels compiled from now on.

    `heap_size` (bytes, or as "256MiB") sizes the current device's heap; CUDA's default is 8 MiB.
    That must come before the first kernel that allocates.
    """
    size = None if heap_size is None else parse_size(heap_size, "heap_size")
    gpu = gpus[api.current_device()]
    numbas.preferred()
    session.watch()
    if size is not None:
        nbytes = in_bytes(size, gpu.total_bytes)
        if not 0 < nbytes <= gpu.total_bytes:
            raise ValueError(
                f"heap_size must be from 1 byte to the card's {pretty(gpu.total_bytes)}"
            )
        try:
            with gpu.current():
                resized = gpu.set_heap_size(nbytes)
        except MemoryError:
            raise out_of_memory(
                "", f"the card has no room for a heap of {pretty(nbytes)}"
            ) from None
        if not resized:
            raise StateError(
                "it is too late to size the device heap: a kernel that allocates has already run. "
                "Call bridges.nrt.enable(heap_size=...) first, in a new process."
            )
    for numba in numbas.imported():
        heap.enable(numba)


def stats() -> HeapStats:
    """Wait for the device, and count the allocations that its kernels have made.

    The record has `alloc` and `free`, `mi_alloc` and `mi_free` (those of arrays), and what is left
    of each pair: `leaked` and `mi_leaked`.
    """
    device = api.current_device()
    with gpus[device].current():
        counts = HeapStats.total(heap.read(numba, device) for numba in numbas.imported())
    if counts is None:
        raise StateError(
            "nothing is counting on this device: call bridges.nrt.enable() first, and stats() "
            "outside graph captures and defer_cleanup()"
        )
    return counts
