"""PyTorch's caching allocator as a source.

PyTorch cannot be made to call us without losing features, so we call it. Blocks come from the free
list of its default stream, which is the one that tensors use.
"""

from __future__ import annotations

import sys
from typing import Any

from bridges._arrays import routing
from bridges._cuda import memory
from bridges._cuda.context import gpus
from bridges._pool.slabs import SlabSource
from bridges._pool.source import Region, Unavailable, Usage

NO_IPC = "it has expandable segments on, and that memory has no IPC handle"
RESET = "cuda.close() has destroyed the memory in its cache"
STORE = "PyTorch's allocator"
MARK = "bridges"  # Our blocks carry this in PyTorch's own records of its memory.
# While a blocking stream is capturing, PyTorch refuses to grow with these words, and does no harm.
_CANNOT_GROW_NOW = "depend on a capturing blocking stream"

lost_devices: set[int] = set()  # Those that were reset after PyTorch had started on them.
marking: set[object] = set()  # Whoever reads those records is in here. Marks cost time.


class Calls:
    """PyTorch's private functions. Making this checks that they are all there."""

    def __init__(self) -> None:
        self.torch = torch = sys.modules["torch"]
        self.allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
        self.delete = torch._C._cuda_cudaCachingAllocator_raw_delete
        self.statistics = torch._C._cuda_memoryStats
        self.empty_cache = torch._C._cuda_emptyCache
        self.get_device, self.set_device = torch._C._cuda_getDevice, torch._C._cuda_setDevice
        self.out_of_memory = torch.cuda.OutOfMemoryError
        self.fraction = getattr(torch._C, "_cuda_getMemoryFraction", None)
        self.get_mark = getattr(torch._C, "_cuda_getMemoryMetadata", str)
        self.set_mark = getattr(torch._C, "_cuda_setMemoryMetadata", str)

    def reserved_and_used(self, device: int) -> tuple[int, int, int]:
        """The third figure is the number of allocations ever made."""
        figures = self.statistics(device)
        reserved, used = figures["reserved_bytes"]["all"], figures["active_bytes"]["all"]
        return reserved["current"], used["current"], figures["allocation"]["all"]["allocated"]


class TorchSource(SlabSource):
    """If it is `automatic`, the user did not ask for it, so it must never take a feature away."""

    def __init__(self, device: int, calls: Calls, automatic: bool) -> None:
        super().__init__(device, "torch", 512)
        self._calls, self._automatic = calls, automatic
        self._most_taken = 0

    def why_unavailable(self) -> str:
        if self.device in lost_devices:
            return RESET
        if self._automatic and self.is_expandable:
            return NO_IPC
        return "it is filling a private pool" if routing.is_under_way(self.device) else ""

    def take(self, nbytes: int, on_legacy: bool) -> Region:
        if self.why_unavailable() or self._is_past_its_fraction(nbytes):
            raise Unavailable
        try:
            region = super().take(nbytes, on_legacy)
        except MemoryError:
            if self._automatic and self._fraction() < 1:
                raise Unavailable from None
            raise
        if self._automatic and self.is_expandable:  # The setting was turned on after our choice.
            self.give(region, True)
            self.trim()
            raise Unavailable
        self._most_taken = max(self._most_taken, self.taken_bytes + region.size)
        return region

    def take_from(self, nbytes: int, free_list: int) -> Region:
        calls = self._calls
        if calls.get_device() != self.device:  # PyTorch may have put off a change of device.
            calls.set_device(self.device)
        users_mark = calls.get_mark() if marking else None
        try:
            if users_mark is not None:
                calls.set_mark(MARK)
            return Region(self, calls.allocate(nbytes, free_list), nbytes)
        except calls.out_of_memory:
            raise MemoryError from None
        except RuntimeError as error:
            if _CANNOT_GROW_NOW in str(error):
                raise Unavailable from None
            raise
        finally:
            if users_mark is not None:
                calls.set_mark(users_mark)

    def give_back(self, region: Region) -> None:
        self._calls.delete(region.ptr)

    def first_seen(self, region: Region) -> None:
        where = memory.locate(region.ptr)
        self.is_expandable = self.is_expandable or not (where is None or where.exportable)

    def free_idle_slabs(self) -> None:
        if not (lost_devices or routing.under_way):
            self._calls.empty_cache()
        self._most_taken = self.taken_bytes

    def has_room(self, nbytes: int, idle_bytes: int) -> bool:
        if self.is_expandable or super().has_room(nbytes, idle_bytes):
            return True
        if idle_bytes < nbytes:
            return False
        # We know only the slabs that we have used. Asking for all is slow, but a trim is slower.
        for slab in self._calls.torch.cuda.memory_snapshot():
            if self._serves_our_requests(slab) and not self.is_too_large(
                slab["total_size"], nbytes
            ):
                if any([b["state"] == "inactive" and b["size"] >= nbytes for b in slab["blocks"]]):
                    return True
        return False

    def usage(self) -> Usage:
        """Tensors are not ours. Of the idle memory, only what we once had counts as reserved."""
        if self.device in lost_devices:
            return Usage(0, 0)
        reserved, used, allocations = self._calls.reserved_and_used(self.device)
        idle = max(0, reserved - used)
        ours = max(0, min(idle, self._most_taken - self.taken_bytes))
        taken = self.taken_bytes
        return Usage(taken + ours, taken, also_idle=idle - ours, activity=allocations)

    def surely_fits(self, nbytes: int, limit: int) -> bool:
        """Reading PyTorch's figures takes ten times as long as its allocation."""
        return max(self.taken_bytes + nbytes + self.granularity, self._most_taken) <= limit

    def store(self) -> object:
        return STORE

    def _fraction(self) -> float:
        return self._calls.fraction(self.device) if self._calls.fraction else 0.0

    def _is_past_its_fraction(self, nbytes: int) -> bool:
        """PyTorch would empty its whole cache before it refused."""
        if not (self._automatic and 0 < (fraction := self._fraction()) < 1):
            return False
        used = self._calls.reserved_and_used(self.device)[1]
        return used + nbytes > fraction * gpus[self.device].total_bytes

    def _serves_our_requests(self, slab: dict[str, Any]) -> bool:
        is_private = any(slab.get("segment_pool_id", ()))
        return bool(slab["device"] == self.device and not slab["stream"] and not is_private)
