"""Allocating, copying and identifying memory. A context must be current."""

from __future__ import annotations

from typing import Any, NamedTuple

from bridges._cuda import api
from bridges._cuda.api import call
from bridges._cuda.context import gpus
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


class Location(NamedTuple):
    """The driver's allocation around an address."""

    device: int
    host_visible: bool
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
    return Location(device, bool(managed or kind == _HOST), int(start) + size, bool(ipc))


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


def copy(dst: int, src: int, nbytes: int, stream: int) -> None:
    call("cuMemcpyAsync", dst, src, nbytes, stream)


def copy_peer(
    dst: int, dst_device: int, src: int, src_device: int, nbytes: int, stream: int
) -> None:
    dst_context, src_context = gpus[dst_device].context, gpus[src_device].context
    call("cuMemcpyPeerAsync", dst, dst_context, src, src_context, nbytes, stream)


class StreamOrderedPool:
    """A device's default pool, made to keep what is freed until it is trimmed."""

    def __init__(self, device: int) -> None:
        supported = api.cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        if not call("cuDeviceGetAttribute", supported, device):
            raise StateError(
                f'GPU {device} has no stream-ordered pool. Use install("cupy") or install("rmm").'
            )
        self.handle: Any = call("cuDeviceGetDefaultMemPool", device)
        never = api.cu.cuuint64_t((1 << 64) - 1)
        call("cuMemPoolSetAttribute", self.handle, self._attribute("RELEASE_THRESHOLD"), never)

    def allocate(self, nbytes: int, stream: int) -> int:
        return int(call("cuMemAllocFromPoolAsync", nbytes, self.handle, stream))

    def free(self, ptr: int, stream: int) -> None:
        call("cuMemFreeAsync", ptr, stream)

    def trim(self) -> None:
        call("cuMemPoolTrimTo", self.handle, 0)

    def restart_peak(self) -> None:
        mark = self._attribute("USED_MEM_HIGH")
        call("cuMemPoolSetAttribute", self.handle, mark, api.cu.cuuint64_t(0))

    def read(self, name: str) -> int:
        return int(call("cuMemPoolGetAttribute", self.handle, self._attribute(name)))

    @staticmethod
    def _attribute(name: str) -> Any:
        return getattr(api.cu.CUmemPool_attribute, f"CU_MEMPOOL_ATTR_{name}")
