"""A pool over an RMM memory resource."""

from __future__ import annotations

from typing import Any

from bridges._clients import libraries, session
from bridges._clients.numba.manager import NumbaManager
from bridges._core.driver import api
from bridges._core.lane import Usage
from bridges._core.lifetime import leak
from bridges._core.pool import Pool
from bridges._core.streams import Stream
from bridges._sizes import total
from bridges.errors import StateError

__all__ = ["RmmNumbaManager", "RmmPool"]


class _Source:
    """The resources behind one device: the user's, or else a pool of our own that starts empty."""

    def __init__(self, mr: Any, adopted: Any, limit: int | None) -> None:
        self.adopted, self.limit = adopted, limit
        resource = adopted or mr.CudaMemoryResource()
        if limit is not None:
            resource = mr.LimitingResourceAdaptor(resource, limit)
        if adopted is None:
            resource = mr.PoolMemoryResource(resource, initial_pool_size=0)
        self.resource = mr.StatisticsResourceAdaptor(resource)
        self._base: int = self.resource.push_counters().current_bytes  # the top counters start here

    def used_bytes(self) -> int:
        return self._base + int(self.resource.allocation_counts.current_bytes)

    def most_used_bytes(self) -> int:
        return self._base + int(self.resource.allocation_counts.peak_bytes)

    def restart_peak(self) -> None:
        self.resource.pop_counters()
        self._base = self.resource.push_counters().current_bytes


class RmmPool(Pool):
    """Takes `DeviceBuffer`s from `resource`.

    By default that is RMM's current resource if the user has set one, and otherwise a pool that
    starts small. A given pool resource serves the device that is current now.
    """

    _name = "rmm"

    def __init__(self, resource: Any = None) -> None:
        self._rmm = rmm = libraries.require("rmm")
        from bridges._clients import rmm as client

        if resource is not None and not isinstance(resource, rmm.mr.DeviceMemoryResource):
            raise TypeError(f"resource must be an RMM memory resource, not {resource!r}")
        session.watch()
        super().__init__()
        self._client = client
        self._given = None if client.is_ours(resource) else resource
        self._given_device = api.current_device() if self._given else None
        self._sources: dict[int, _Source] = {}
        self._earlier: dict[int, list[_Source]] = {}  # replaced while they had buffers out
        self._limits: dict[int, int | None] = {}

    def _take(self, nbytes: int, device: int, stream: Stream) -> tuple[int, object]:
        rmm, resource = self._rmm, self._sources[device].resource
        try:
            buffer = rmm.DeviceBuffer(
                size=nbytes, stream=rmm.pylibrmm.stream.Stream(stream), mr=resource
            )
        except MemoryError as error:
            if "CUDA error" in str(error) and "out_of_memory" not in str(error):
                raise StateError(f"RMM could not allocate: {error}") from None
            raise
        return buffer.ptr, buffer

    def _trim(self, device: int) -> None:
        """RMM's pool cannot shrink, but one of our own can be replaced once it is empty."""
        source, reserved = self._sources[device], self._usage(device).reserved
        if source.adopted is None and reserved and not source.used_bytes():
            if self._client.can_change_resource(device):
                self._open(device)
                self._lanes[device].announce()

    def _usage(self, device: int) -> Usage:
        earlier = self._earlier[device] = [s for s in self._earlier[device] if s.used_bytes()]
        sources = [self._sources[device], *earlier]
        return Usage(
            reserved=total(map(self._reserved, sources)),
            used=sum(source.used_bytes() for source in sources),
            most_used=sources[0].most_used_bytes(),
            limit=sources[0].limit,
        )

    def _restart_peak(self, device: int) -> None:
        self._sources[device].restart_peak()

    def _reserved(self, source: _Source) -> int | None:
        for resource in self._client.chain(source.resource):
            if hasattr(resource, "pool_size"):
                return int(resource.pool_size())
            if self._is_stateless(resource):
                return source.used_bytes()
            if isinstance(
                resource, self._rmm.mr.ArenaMemoryResource | self._rmm.mr.FixedSizeMemoryResource
            ):
                break
        return None

    def _open(self, device: int) -> None:
        adopted = self._wanted(device)
        if any(adopted is lost for lost in _lost):
            raise StateError(
                f"cuda.close() destroyed the memory of your {type(adopted).__name__}. Make a new "
                "one, for example with rmm.reinitialize(), and call bridges.install() again."
            )
        earlier = self._earlier.setdefault(device, [])
        if (old := self._sources.get(device)) and old.used_bytes():
            earlier.append(old)
        self._sources[device] = _Source(self._rmm.mr, adopted, self._limits.get(device))

    def _set_limit(self, device: int, nbytes: int | None) -> None:
        self._limits[device] = nbytes
        self._keep_up(device)

    def _lose(self, device: int) -> None:
        source = self._sources.pop(device)
        self._limits.pop(device, None)
        leak((source, self._earlier.pop(device)))
        if source.adopted is not None and not self._is_stateless(source.adopted):
            _lost.append(source.adopted)

    def _draws_on(self, source: object) -> bool:
        if self._given is None:
            return isinstance(source, self._rmm.mr.DeviceMemoryResource)
        return source in self._client.chain(self._given)

    def _rmm_resource(self, device: int) -> Any:
        self._keep_up(device)
        if self._limits.get(device) and self._earlier[device]:
            return None  # the limiting adaptor does not know of the earlier buffers
        return self._sources[device].resource

    def _keep_up(self, device: int) -> None:
        """Make new resources if the limit has changed, or the resource that the user has set."""
        source, limit = self._sources[device], self._limits.get(device)
        if self._client.can_change_resource(device):
            if source.limit != limit or source.adopted is not self._wanted(device):
                self._open(device)
                if lane := self._lanes.get(device):
                    lane.renew()

    def _wanted(self, device: int) -> Any:
        if self._given and (device == self._given_device or self._is_stateless(self._given)):
            return self._given
        return self._client.users_resource(device)

    def _is_stateless(self, resource: Any) -> bool:
        return type(resource) in (
            self._rmm.mr.CudaMemoryResource,
            self._rmm.mr.ManagedMemoryResource,
        )


_lost: list[Any] = []  # users' resources whose memory went with a reset of the device


class RmmNumbaManager(NumbaManager):
    """For `cuda.set_memory_manager`. It installs an RmmPool when Numba first needs memory."""

    _pool_class = RmmPool


_numba_memory_manager = RmmNumbaManager  # what NUMBA_CUDA_MEMORY_MANAGER looks for
