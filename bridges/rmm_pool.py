"""A pool over an RMM memory resource."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from bridges._base import packages
from bridges._base.leak import leak
from bridges._cuda import api, presence
from bridges._cuda.context import gpus
from bridges._cuda.streams import LEGACY, Stream
from bridges._libraries import session
from bridges._libraries.plugin import InstallingManager
from bridges._pool.options import SourceKind
from bridges._pool.pool import Pool
from bridges._pool.slabs import SMALLEST_SHARE
from bridges._pool.source import Region, Source, Terms, Usage
from bridges.errors import StateError

__all__ = ["RmmNumbaManager", "RmmPool"]

_lost: list[Any] = []  # Users' resources whose memory went with a reset of the device.


class RmmPool(Pool):
    """Takes blocks from `resource`.

    By default that is RMM's current resource if the user has set one, and otherwise a pool that
    starts small. A given pool resource serves the device that is current now.
    """

    def __init__(self, resource: Any = None) -> None:
        self._mr = packages.require("rmm").mr
        from bridges._libraries import rmm as library

        if resource is not None and not isinstance(resource, self._mr.DeviceMemoryResource):
            raise TypeError(f"resource must be an RMM memory resource, not {resource!r}")
        session.watch()
        self._library = library
        self._given = None if library.is_ours(resource) else resource
        self._given_device = api.current_device() if self._given else None
        super().__init__()

    def _source_kind(self) -> SourceKind:
        return SourceKind("rmm", self._open, self._draws_on, self._is_users)

    def _open(self, device: int) -> Source:
        return _RmmSource(device, self._library, self._users_resource, None)

    def _draws_on(self, thing: object) -> bool:
        if self._given is None:
            return isinstance(thing, self._mr.DeviceMemoryResource)
        return thing in self._library.chain(self._given)

    def _is_users(self) -> bool:
        return any(map(self._users_resource, range(presence.most_devices())))

    def _users_resource(self, device: int) -> Any:
        if self._given and (
            device == self._given_device or self._library.is_stateless(self._given)
        ):
            return self._given
        return self._library.users_resource(device)


class _RmmSource(Source):
    """The user's resource, or else a pool of our own that starts empty, under our adaptors."""

    def __init__(
        self, device: int, library: Any, users_resource: Callable[[int], Any], limit: int | None
    ) -> None:
        super().__init__(device, "rmm")
        self._rmm, self._library = packages.require("rmm"), library
        self._users_resource, self._limit = users_resource, limit
        self._adopted = users_resource(device)
        if any(self._adopted is lost for lost in _lost):
            raise StateError(
                f"cuda.close() destroyed the memory of your {type(self._adopted).__name__}. Make "
                "a new one, for example with rmm.reinitialize(), and call bridges.install() again."
            )
        self._resource: Any = None
        self._base = 0  # The adaptor's top counters, whose peak can be restarted, count from here.
        self._largest = 0  # Of our requests. The pool has a slab at least that large.
        wrap = self._rmm.pylibrmm.stream.Stream
        self._streams = {True: wrap(Stream(LEGACY)), False: wrap(gpus[device].stream)}
        self._build()

    def rmm_resource(self) -> Any:
        """Through this, RMM reaches the same memory without calling Python."""
        return self._resource

    def bytes_through_rmm(self) -> int:
        return self.usage().used or 0

    def take(self, nbytes: int, on_legacy: bool) -> Region:
        resource = self._resource
        try:
            ptr = resource.allocate(nbytes, self._streams[on_legacy])
        except MemoryError as error:
            if "CUDA error" in str(error) and "out_of_memory" not in str(error):
                raise StateError(f"RMM could not allocate: {error}") from None
            raise
        self._largest = max(self._largest, nbytes)
        return Region(self, ptr, nbytes, resource, early=True)

    def give(self, region: Region, on_legacy: bool) -> None:
        region.handle.deallocate(region.ptr, region.size, self._streams[on_legacy])

    def has_room(self, nbytes: int, idle_bytes: int) -> bool:
        """Only an empty pool of our own can give its slabs back, so only there does this matter."""
        if self._adopted is not None or self.usage().used:
            return True
        if idle_bytes // SMALLEST_SHARE > nbytes:
            return False
        return nbytes <= self._largest or nbytes < self.terms.large_bytes

    def trim(self) -> None:
        """RMM's pool cannot shrink, but one of our own can be replaced once it is empty."""
        reserved, used, *_ = self.usage()
        if self._adopted is None and reserved and not used:
            if self._library.can_change_resource(self.device):
                # The old pool waits for the device as it goes, and keeps the GIL meanwhile. A
                # stream callback that is written in Python could then never run.
                gpus[self.device].wait_for_all()
                self._build()

    def usage(self) -> Usage:
        counts = self._resource.allocation_counts
        used, most_used = self._base + counts.current_bytes, self._base + counts.peak_bytes
        return Usage(self._reserved(used), used, most_used, self._limit, 0, counts.total_count)

    def store(self) -> object:
        return self._library.store_of(self._adopted) or self

    def restart_peak(self) -> None:
        self._resource.pop_counters()
        self._base = self._resource.push_counters().current_bytes

    def follow(self, terms: Terms) -> Source:
        """Neither the limit of RMM's adaptor nor what it draws on can be changed in place."""
        self.terms = terms
        if not self._library.can_change_resource(self.device):
            return self
        users = self._users_resource(self.device)
        if terms.limit == self._limit and (users is self._adopted or terms.is_resting):
            return self
        return _RmmSource(self.device, self._library, self._users_resource, terms.limit).follow(
            terms
        )

    def close(self) -> None:
        super().close()
        leak(self._resource)
        if self._adopted is not None and not self._library.is_stateless(self._adopted):
            _lost.append(self._adopted)

    def _build(self) -> None:
        mr = self._rmm.mr
        resource = self._adopted or mr.CudaMemoryResource()
        if self._limit is not None:
            resource = mr.LimitingResourceAdaptor(resource, self._limit)
        if self._adopted is None:
            resource = mr.PoolMemoryResource(resource, initial_pool_size=0)
        counted = mr.StatisticsResourceAdaptor(resource)
        self._base = counted.push_counters().current_bytes
        self._resource, self._largest = counted, 0

    def _reserved(self, used: int) -> int | None:
        mr = self._rmm.mr
        for resource in self._library.chain(self._resource):
            if hasattr(resource, "pool_size"):
                return int(resource.pool_size())
            if self._library.is_stateless(resource):
                return used
            if isinstance(resource, (mr.ArenaMemoryResource, mr.FixedSizeMemoryResource)):
                break
        return None


class RmmNumbaManager(InstallingManager):
    """For `cuda.set_memory_manager`. It installs an RmmPool when Numba first needs memory."""

    _pool_class = RmmPool


_numba_memory_manager = RmmNumbaManager  # This is what NUMBA_CUDA_MEMORY_MANAGER looks for.
