"""cuda.core: a MemoryResource over the pool, as every device's default.

numba-cuda copies NumPy arguments of kernels into buffers from that resource.
"""

from __future__ import annotations

from typing import Any

from cuda.core import Buffer, Device, DeviceMemoryResource, MemoryResource
from cuda.core.graph import GraphBuilder

from bridges._clients import patches
from bridges._core.by_address import ByAddress
from bridges._core.client import Client, outside, through_us
from bridges._core.driver import api
from bridges._core.pool import Pool
from bridges._core.streams import as_stream
from bridges._reports.snapshot import LibraryRecord

_theirs = vars(Device)["memory_resource"]


class PoolResource(MemoryResource):
    is_device_accessible = True

    def __init__(self, pool: Pool, device: int) -> None:
        self._pool, self._device = pool, device
        self._blocks = ByAddress()

    def allocate(self, size: int, *, stream: Any = None) -> Any:
        block = self._pool._lanes[self._device].take(size, "cuda.core", as_stream(stream))
        self._blocks.add(block)
        return Buffer.from_handle(block.ptr, block.nbytes, mr=self, stream=stream)

    def deallocate(self, ptr: Any, size: int, *, stream: Any = None) -> None:
        self._blocks.drop(int(ptr))

    @property
    def device_id(self) -> int:
        return self._device

    @property
    def is_host_accessible(self) -> bool:
        return self._pool._lanes[self._device].is_host_visible()


class CoreClient(Client):
    def attach(self, pool: Pool) -> None:
        ours = [PoolResource(pool, device) for device in range(api.device_count)]

        def memory_resource(device: Any) -> Any:
            resource = _theirs.__get__(device)
            return ours[device.device_id] if _is_default(resource) else resource

        # Each thread has Device objects of its own, so setting the attribute would reach only one.
        patches.replace(Device, "memory_resource", property(memory_resource, _set_resource))

    def detach(self) -> None:
        patches.replace(Device, "memory_resource", _theirs)

    def status(self, pool: Pool, device: int) -> LibraryRecord:
        resource = Device(device).memory_resource
        if isinstance(resource, PoolResource):
            return through_us(pool)
        return outside(f"this thread's Device was given a {type(resource).__name__} of its own")


def _is_default(resource: Any) -> bool:
    if isinstance(resource, DeviceMemoryResource):
        return not resource.is_handle_owned
    return type(resource).__name__ == "_SynchronousMemoryResource"  # on cards with no driver pool


def _set_resource(device: Any, resource: Any) -> None:
    if isinstance(resource, PoolResource):  # saved and put back: it must not outlast the pool
        resource = DeviceMemoryResource(device.device_id)
    _theirs.__set__(device, resource)


def make_client(name: str) -> Client:
    patches.watch_captures(GraphBuilder, "begin_building", lambda builder: builder.stream)
    return CoreClient()
