"""cuda.core: a MemoryResource over the pool, as every device's default.

numba-cuda copies NumPy arguments of kernels into buffers from that resource.
"""

from __future__ import annotations

from typing import Any

from cuda.core import Buffer, Device, DeviceMemoryResource, MemoryResource

from bridges._cuda.streams import meaning_of_zero
from bridges._libraries import patches
from bridges._libraries.by_address import ByAddress
from bridges._pool import figures
from bridges._pool.library import Library, outside, through_us
from bridges._pool.state import PoolState
from bridges._reports.snapshot import LibraryRecord


class PoolResource(MemoryResource):
    is_device_accessible = True

    def __init__(self, pool: PoolState, device: int) -> None:
        self._pool, self._device = pool, device
        self._blocks = ByAddress(pool, device, "cuda.core", meaning_of_zero())

    def allocate(self, size: int, *, stream: Any = None) -> Any:
        ptr = self._blocks.allocate(size, stream)
        try:
            return Buffer.from_handle(ptr, int(size), mr=self, stream=stream)
        except BaseException:
            self._blocks.deallocate(ptr)
            raise

    def deallocate(self, ptr: Any, size: int, *, stream: Any = None) -> None:
        self._blocks.deallocate(ptr, size, stream)

    @property
    def device_id(self) -> int:
        return self._device

    @property
    def is_host_accessible(self) -> bool:
        return figures.is_host_visible(self._pool.on(self._device))


class CoreLibrary(Library):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        # Each thread has Device objects of its own, so setting the attribute would reach only one.
        self._patch = patches.Patch(Device, "memory_resource")
        with patches.feature(self, patches.CAPTURES):
            from cuda.core.graph import GraphBuilder

            patches.watch_captures(
                GraphBuilder, "begin_building", "end_building", lambda it: it.stream
            )

    def attach(self, pool: PoolState) -> None:
        theirs = self._patch.original
        ours: dict[int, PoolResource] = {}

        def get_resource(device: Any) -> Any:
            resource, number = theirs.__get__(device), device.device_id
            if not _is_default(resource):
                return resource
            return ours.get(number) or ours.setdefault(number, PoolResource(pool, number))

        def set_resource(device: Any, resource: Any) -> None:
            # One of ours that was saved and is put back must not outlast the pool.
            if isinstance(resource, PoolResource):
                resource = DeviceMemoryResource(device.device_id)
            theirs.__set__(device, resource)

        self._patch.apply(property(get_resource, set_resource))

    def detach(self) -> None:
        self._patch.undo()

    def status(self, pool: PoolState, device: int) -> LibraryRecord:
        resource = Device(device).memory_resource
        if isinstance(resource, PoolResource):
            return through_us(pool)
        return outside(f"this thread's Device was given a {type(resource).__name__} of its own")


def _is_default(resource: Any) -> bool:
    if isinstance(resource, DeviceMemoryResource):
        return not resource.is_handle_owned
    # This is the default on a card that has no stream-ordered pool.
    return type(resource).__name__ == "_SynchronousMemoryResource"
