"""Allocating, copying and identifying memory. A context must be current."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

from bridges._cuda import api, graphs
from bridges._cuda.api import call
from bridges._cuda.context import gpus
from bridges._cuda.streams import LEGACY
from bridges.errors import StateError

_PORTABLE = 1
_HOST = 1
_POINTER_ATTRIBUTES = (
    "MEMORY_TYPE",
    "IS_MANAGED",
    "DEVICE_ORDINAL",
    "RANGE_START_ADDR",
    "RANGE_SIZE",
    "IS_LEGACY_CUDA_IPC_CAPABLE",
)
STEP_BYTES = 32 << 20  # A stream-ordered pool reserves memory in steps of this size.
_NEVER = (1 << 64) - 1

# For each stream-ordered pool: the release threshold that we found, and who of ours has raised it.
_thresholds: dict[int, tuple[int, set[int]]] = {}
_for_jax: dict[int, int] = {}  # The threshold that we have given each of them for JAX.


class Location(NamedTuple):
    """The driver's allocation around an address."""

    device: int
    host_visible: bool
    start: int
    end: int
    exportable: bool


def locate(ptr: int) -> Location | None:
    """None for memory that CUDA does not know, such as a NumPy array's."""
    names = api.cu.CUpointer_attribute
    wanted = [getattr(names, f"CU_POINTER_ATTRIBUTE_{name}") for name in _POINTER_ATTRIBUTES]
    kind, managed, device, start, size, ipc = call(
        "cuPointerGetAttributes", len(wanted), wanted, ptr
    )
    if not kind:
        return None
    host_visible = bool(managed or kind == _HOST)
    return Location(device, host_visible, int(start), int(start) + size, bool(ipc))


def is_managed(ptr: int) -> bool:
    return bool(_attribute_of(ptr, "IS_MANAGED"))


def slab_id(ptr: int) -> int:
    """This tells apart the driver's allocations that had the same address. With none, it is 0."""
    return _attribute_of(ptr, "BUFFER_ID")


def _attribute_of(ptr: int, name: str) -> int:
    attribute = getattr(api.cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    return int(call("cuPointerGetAttributes", 1, [attribute], ptr)[0])


def slab_around(ptr: int) -> tuple[int, int] | None:
    """The start and the size of the driver's allocation around an address, if there is one."""
    status, *found = api.cu.cuMemGetAddressRange(ptr)
    return None if status else (int(found[0]), found[1])


def allocate(nbytes: int) -> int:
    return int(call("cuMemAlloc", nbytes))


def free(ptr: int) -> None:
    call("cuMemFree", ptr)


def allocate_pinned(nbytes: int) -> int:
    return int(call("cuMemHostAlloc", nbytes, _PORTABLE))


def free_pinned(ptr: int) -> None:
    call("cuMemFreeHost", ptr)


def fill(ptr: int, value: int, nbytes: int, stream: int) -> None:
    call("cuMemsetD8Async", ptr, value, nbytes, stream)


def fill_pairs(ptr: int, value: int, count: int, stream: int) -> None:
    call("cuMemsetD16Async", ptr, value, count, stream)


def copy(dst: int, src: int, nbytes: int, stream: int) -> None:
    call("cuMemcpyAsync", dst, src, nbytes, stream)


def copy_peer(
    dst: int, dst_device: int, src: int, src_device: int, nbytes: int, stream: int
) -> None:
    dst_context, src_context = gpus[dst_device].context, gpus[src_device].context
    call("cuMemcpyPeerAsync", dst, dst_context, src, src_context, nbytes, stream)


class StreamOrderedPool:
    """The pool that `cuMemAllocAsync` uses on a device: the user's choice, or the default."""

    def __init__(self, device: int, *, default: bool = False) -> None:
        supported = api.cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        if not call("cuDeviceGetAttribute", supported, device):
            raise StateError(
                f'GPU {device} has no stream-ordered pool. Use install("cupy") or install("rmm").'
            )
        self._device = device
        name = "cuDeviceGetDefaultMemPool" if default else "cuDeviceGetMemPool"
        self.handle: Any = call(name, device)

    def keep_idle_memory(self) -> None:
        """By default the pool is trimmed at every wait. A threshold of the user's stays."""
        threshold = self.read("RELEASE_THRESHOLD")
        users, keepers = _thresholds.setdefault(int(self.handle), (threshold, set()))
        keepers.add(id(self))
        if threshold in (0, _for_jax.get(int(self.handle))):
            self._set("RELEASE_THRESHOLD", _NEVER if users in (0, threshold) else users)

    def keep_up_to(self, nbytes: int) -> None:
        """JAX has just set the threshold to 0. This applies unless a pool of ours keeps more."""
        if not self.read("RELEASE_THRESHOLD"):
            _for_jax[int(self.handle)] = nbytes
            self._set("RELEASE_THRESHOLD", nbytes)

    def stop_keeping(self) -> None:
        """Put the threshold back, if no other pool of ours needs it."""
        users, keepers = _thresholds.get(int(self.handle), (0, set()))
        if id(self) in keepers:
            keepers.remove(id(self))
            if not keepers:
                del _thresholds[int(self.handle)]
                if self.read("RELEASE_THRESHOLD") == _NEVER:
                    self._set("RELEASE_THRESHOLD", users or _for_jax.get(int(self.handle), 0))

    def open_to_peers(self) -> None:
        """Turning peer access on for a context does not cover this kind of memory."""
        for peer in range(api.device_count):
            if peer != self._device and call("cuDeviceCanAccessPeer", peer, self._device):
                access = api.cu.CUmemAccessDesc()
                access.location.type = api.cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
                access.location.id = peer
                access.flags = api.cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                api.cu.cuMemPoolSetAccess(self.handle, [access], 1)  # A card may have too many.

    def allocate(self, nbytes: int, stream: int) -> int:
        return int(call("cuMemAllocFromPoolAsync", nbytes, self.handle, stream))

    def free(self, ptr: int, stream: int) -> None:
        call("cuMemFreeAsync", ptr, stream)

    def trim(self) -> int:
        """Wait for the device, and give it what is idle. Returns the bytes that the card got."""
        gpu, before = gpus[self._device], self.read("RESERVED_MEM_CURRENT")
        ours = gpu.stream.handle
        gpu.wait_for_all()
        # The driver gives memory back only after a wait for the very stream that it was freed on.
        if not graphs.is_capturing(LEGACY):
            gpu.synchronize(LEGACY)
        gpu.synchronize(ours)
        call("cuMemPoolTrimTo", self.handle, 0)
        # We do not know the other streams, so what they freed is taken and freed again on ours.
        if self.idle_bytes() >= STEP_BYTES:
            with contextlib.suppress(MemoryError):
                self.free(self.allocate(self.idle_bytes(), ours), ours)
            gpu.synchronize(ours)
            call("cuMemPoolTrimTo", self.handle, 0)
        return max(0, before - self.read("RESERVED_MEM_CURRENT"))

    def idle_bytes(self) -> int:
        return self.read("RESERVED_MEM_CURRENT") - self.read("USED_MEM_CURRENT")

    def restart_peak(self) -> None:
        self._set("USED_MEM_HIGH", 0)

    def read(self, name: str) -> int:
        return int(call("cuMemPoolGetAttribute", self.handle, self._attribute(name)))

    def _set(self, name: str, value: int) -> None:
        call("cuMemPoolSetAttribute", self.handle, self._attribute(name), api.cu.cuuint64_t(value))

    @staticmethod
    def _attribute(name: str) -> Any:
        return getattr(api.cu.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}")
