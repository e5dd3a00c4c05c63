"""An RMM memory resource as a source."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import rmm

from bridges._base.leak import leak
from bridges._cuda import api, presence
from bridges._cuda.context import gpus
from bridges._cuda.streams import LEGACY, Stream
from bridges._libraries.rmm.resources import (
    can_change_resource,
    chain,
    is_stateless,
    store_of,
    users_resource,
)
from bridges._pool.options import SourceKind
from bridges._pool.source import Region, Source, Terms, Usage
from bridges.errors import StateError

_ALIGNMENT = 512  # CuPy's blocks have this, and textures need it. RMM promises only half.
_lost: list[Any] = []  # Users' resources whose memory went with a reset of the device.


def kind(given: Any = None) -> SourceKind:
    """It draws on `given`, or on what the user has set in RMM, or else on a pool of our own."""
    given_device = api.current_device() if given else None

    def resource_for(device: int) -> Any:
        is_given = given and (device == given_device or is_stateless(given))
        return given if is_given else users_resource(device)

    def draws_on(thing: object) -> bool:
        return thing in chain(given) if given else isinstance(thing, rmm.mr.DeviceMemoryResource)

    def is_users() -> bool:
        return any(map(resource_for, range(presence.most_devices())))

    return SourceKind(
        "rmm", lambda device: RmmSource(device, resource_for, None), draws_on, is_users
    )


class RmmSource(Source):
    """The user's resource, or else a pool of our own that starts empty, under our adaptors."""

    def __init__(
        self, device: int, users_resource: Callable[[int], Any], limit: int | None
    ) -> None:
        super().__init__(device, "rmm")
        self._users_resource, self._limit = users_resource, limit
        self._adopted = users_resource(device)
        if any(self._adopted is lost for lost in _lost):
            raise StateError(
                f"cuda.close() destroyed the memory of your {type(self._adopted).__name__}. Make "
                "a new one, for example with rmm.reinitialize(), and call bridges.install() again."
            )
        self.can_shrink = False
        self._resource: Any = None
        self._padding = 0  # The bytes that we have taken only to align blocks.
        self._base = 0  # The adaptor's top counters, whose peak can be restarted, count from here.
        self._largest = 0  # Of our requests. The pool has a slab at least that large.
        wrap = rmm.pylibrmm.stream.Stream
        self._streams = {True: wrap(Stream(LEGACY)), False: wrap(gpus[device].stream)}
        self._build()

    def rmm_resource(self) -> Any:
        """Through this, RMM reaches the same memory without calling Python."""
        return self._resource

    def bytes_through_rmm(self) -> int:
        return self.usage().used or 0

    def take(self, nbytes: int, on_legacy: bool) -> Region:
        resource, stream, size = self._resource, self._streams[on_legacy], nbytes
        start = _allocate(resource, size, stream)
        if start % _ALIGNMENT:
            resource.deallocate(start, size, stream)
            size += _ALIGNMENT
            start = _allocate(resource, size, stream)
        self._largest, self._padding = max(self._largest, nbytes), self._padding + size - nbytes
        return Region(self, start + -start % _ALIGNMENT, nbytes, (resource, start, size), True)

    def give(self, region: Region, on_legacy: bool) -> None:
        resource, start, size = region.handle
        resource.deallocate(start, size, self._streams[on_legacy])
        self._padding -= size - region.size

    def has_room(self, nbytes: int, on_legacy: bool) -> bool:
        """Only an empty pool of our own can give its slabs back, so only there does this matter."""
        if self._adopted is not None or self.usage().used:
            return True
        return nbytes <= self._largest <= 2 * nbytes

    def largest_idle_slab(self) -> int:
        return 0 if self._adopted is not None or self.usage().used else self._largest

    def trim(self) -> None:
        """RMM's pool cannot shrink, but one of our own can be replaced once it is empty."""
        reserved, used, *_ = self.usage()
        if self._adopted is None and reserved and not used:
            if can_change_resource(self.device):
                # The old pool waits for the device as it goes, and keeps the GIL meanwhile. A
                # stream callback that is written in Python could then never run.
                gpus[self.device].wait_for_all()
                self._build()

    def usage(self) -> Usage:
        counts = self._resource.allocation_counts
        base = self._base - self._padding
        used, most_used = base + counts.current_bytes, base + counts.peak_bytes
        return Usage(self._reserved(used), used, most_used, self._limit, 0, counts.total_count)

    def store(self) -> object:
        return store_of(self._adopted) or self

    def restart_peak(self) -> None:
        self._resource.pop_counters()
        self._base = self._resource.push_counters().current_bytes

    def follow(self, terms: Terms) -> Source:
        """Neither the limit of RMM's adaptor nor what it draws on can be changed in place."""
        self.terms = terms
        if not can_change_resource(self.device):
            return self
        users = self._users_resource(self.device)
        if terms.limit == self._limit and (users is self._adopted or terms.is_resting):
            return self
        return RmmSource(self.device, self._users_resource, terms.limit).follow(terms)

    def close(self) -> None:
        super().close()
        leak(self._resource)
        if self._adopted is not None and not is_stateless(self._adopted):
            _lost.append(self._adopted)

    def _build(self) -> None:
        mr = rmm.mr
        resource = self._adopted or mr.CudaMemoryResource()
        if self._limit is not None:
            resource = mr.LimitingResourceAdaptor(resource, self._limit)
        if self._adopted is None:
            resource = mr.PoolMemoryResource(resource, initial_pool_size=0)
        counted = mr.StatisticsResourceAdaptor(resource)
        self._base = counted.push_counters().current_bytes
        self._resource, self._largest = counted, 0

    def _reserved(self, used: int) -> int | None:
        mr = rmm.mr
        for resource in chain(self._resource):
            if hasattr(resource, "pool_size"):
                return int(resource.pool_size())
            if is_stateless(resource):
                return used
            if isinstance(resource, (mr.ArenaMemoryResource, mr.FixedSizeMemoryResource)):
                break
        return None


def _allocate(resource: Any, nbytes: int, stream: Any) -> int:
    try:
        return int(resource.allocate(nbytes, stream))
    except MemoryError as error:
        if "CUDA error" in str(error) and "out_of_memory" not in str(error):
            raise StateError(f"RMM could not allocate: {error}") from None
        raise
