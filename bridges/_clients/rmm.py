"""RMM, and so cuDF: natively where the pool has an RMM resource, else through a callback."""

from __future__ import annotations

import atexit
import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import rmm

from bridges._core import recovery
from bridges._core.by_address import ByAddress
from bridges._core.client import Client, outside, through_us
from bridges._core.driver import api
from bridges._core.lane import Lane
from bridges._core.lifetime import leak
from bridges._core.pool import Pool
from bridges._core.streams import as_stream
from bridges._reports.snapshot import LibraryRecord
from bridges._sizes import pretty
from bridges.errors import StateError

_thread = threading.local()


def chain(resource: Any) -> Iterator[Any]:
    """A resource, then each that it draws on."""
    while resource is not None:
        yield resource
        resource = getattr(resource, "upstream_mr", None)


def is_ours(resource: Any) -> bool:
    return resource in _client.ours.values()


def users_resource(device: int) -> Any:
    """The resource that the user has set, before us or since; None for RMM's default."""
    resource = rmm.mr.get_per_device_resource(device)
    if is_ours(resource) or _client.wrapped(device):
        resource = _client.before[device]
    return None if type(resource) is rmm.mr.CudaMemoryResource else resource


def can_change_resource(device: int) -> bool:
    """Not while RMM waits to retry on the present one, nor reaches it under a user's adaptor."""
    if getattr(_thread, "recovering", False):
        return False
    return not (_client.wrapped(device) and device in _client.native)


def _callback_resource(pool: Pool, device: int) -> Any:
    blocks = ByAddress()

    def allocate(nbytes: int, stream: Any) -> int:
        lane = pool._lanes[device]
        block = lane.take(nbytes, "rmm", None if lane.holding.safe else as_stream(stream))
        blocks.add(block)
        return block.ptr

    def deallocate(ptr: int, nbytes: int, stream: Any) -> None:
        blocks.drop(ptr)

    resource = rmm.mr.CallbackMemoryResource(allocate, deallocate)
    leak(resource)  # buffers in C++ point at the two functions without owning them
    return resource


class RmmClient(Client):
    def __init__(self) -> None:
        self.before: dict[int, Any] = {}
        self.ours: dict[int, Any] = {}
        self._serves: Pool | None = None  # the pool that `ours` draw on
        self._callbacks: dict[int, Any] = {}
        self.native: dict[int, Any] = {}  # the pool's resource inside `ours`

    def wrapped(self, device: int) -> bool:
        """Whether the user has put an adaptor over our resource for the present pool."""
        return self._serves is self.pool and self._is_upstream(device)

    def _is_upstream(self, device: int) -> bool:
        _, *upstream = chain(rmm.mr.get_per_device_resource(device))
        return self.ours.get(device) in upstream

    def would_lose(self, pool: Pool) -> bool:
        return bool(self._dropped_by(pool))

    def _dropped_by(self, pool: Pool) -> dict[int, Any]:
        """The user's resources that `pool` does not draw on, by device."""
        theirs = {device: users_resource(device) for device in self._unwrapped()}
        return {d: mr for d, mr in theirs.items() if mr is not None and not pool._draws_on(mr)}

    def _unwrapped(self) -> list[int]:
        return [device for device in range(api.device_count) if not self.wrapped(device)]

    def attach(self, pool: Pool) -> None:
        for device, theirs in self._dropped_by(pool).items():
            raise StateError(
                f"RMM's resource on GPU {device} was set to a {type(theirs).__name__}, which "
                f'this {pool._name} pool would drop. Use install("rmm") to share it; '
                'or leave "rmm" out of libraries=; or first call rmm.reinitialize().'
            )
        devices = self._unwrapped()
        if self._serves is not pool:
            self._serves, self._callbacks, self.native = pool, {}, {}
        for device in devices:
            current = rmm.mr.get_per_device_resource(device)
            if not is_ours(current):
                self.before[device] = current
                self._use_callback(pool, device)
            # Going native makes a context, so on a device that has none it waits for first use.
            if api.device_count == 1 or api.has_context(device):
                pool._lanes[device].announce()  # before `join` does, as the limit is checked next
        for lane in tuple(pool._lanes.values()):
            if trouble := self._limit_trouble(lane):
                warnings.warn(f"rmm {trouble}", RuntimeWarning, stacklevel=2)

    def detach(self) -> None:
        # Under an adaptor of the user's, ours must stay, and is remembered in case we come back.
        for device in [device for device in self.ours if not self._is_upstream(device)]:
            if rmm.mr.get_per_device_resource(device) is self.ours[device]:
                rmm.mr.set_per_device_resource(device, self.before[device])
            for state in (self.before, self.ours, self._callbacks, self.native):
                state.pop(device, None)

    def status(self, pool: Pool, device: int) -> LibraryRecord:
        current = rmm.mr.get_per_device_resource(device)
        if self.ours.get(device) not in chain(current):
            name = type(current).__name__
            return outside(f"it has left: its resource was set to a {name} after install()")
        if device not in self.native:
            return through_us(pool)
        reason = self._limit_trouble(pool._lanes[device]) or (
            "allocates natively; pass its objects to kernels through to_numba()"
        )
        return LibraryRecord(shared=True, stream_safe=False, recovers=True, reason=reason)

    def _limit_trouble(self, lane: Lane) -> str:
        """A new limit takes a new resource, which cannot be put under the user's adaptor."""
        if lane.device not in self.native:
            return ""
        with lane.working():
            earlier = lane.usage().limit
        if earlier == lane.limit:
            return ""
        return (
            ("is not bound by the limit" if earlier is None else f"keeps to {pretty(earlier)}")
            + ", because its resource cannot be replaced under an adaptor (rmm.statistics adds "
            "one) or in a callback. Set the limit first, or call install() again afterwards."
        )

    def serve(self, lane: Lane) -> None:
        device = lane.device
        if not is_ours(rmm.mr.get_per_device_resource(device)):
            return
        native = lane.pool._rmm_resource(device)
        if native is None:
            self._use_callback(lane.pool, device)
        elif native is not self.native.get(device):
            callback = functools.partial(self._recover, lane, id(native))
            leak(callback)
            resource = rmm.mr.FailureCallbackResourceAdaptor(native, callback)
            if isinstance(self.before[device], rmm.mr.StatisticsResourceAdaptor):
                resource = rmm.mr.StatisticsResourceAdaptor(resource)  # rmm.statistics looks on top
            self.native[device] = native
            self._set(device, resource)

    def forget(self, device: int) -> None:
        if self.pool is not None and is_ours(rmm.mr.get_per_device_resource(device)):
            self._use_callback(self.pool, device)

    def _use_callback(self, pool: Pool, device: int) -> None:
        if device not in self._callbacks:
            self._callbacks[device] = _callback_resource(pool, device)
        self._set(device, self._callbacks[device])
        self.native.pop(device, None)

    def _set(self, device: int, resource: Any) -> None:
        rmm.mr.set_per_device_resource(device, resource)
        self.ours[device] = resource

    def _recover(self, lane: Lane, native_id: int, nbytes: int) -> bool:
        """RMM has run out. Make room, proved by an allocation of our own, and have it retry."""
        if id(self.native.get(lane.device)) != native_id:
            return False  # someone kept a resource that the pool no longer draws on
        was_recovering = getattr(_thread, "recovering", False)
        try:
            _thread.recovering = True
            recovery.insist(lane, nbytes, "rmm", lambda: lane.try_out(nbytes))
        finally:
            _thread.recovering = was_recovering
        return True

    def reinitialize(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Make way for the resources of `rmm.reinitialize()`, then adopt them if the pool can."""
        pool = self.pool
        if pool is not None:
            pool.trim()
        try:
            original(*args, **kwargs)
        finally:
            if pool is not None:
                self.join(pool)


_client = RmmClient()


def make_client(name: str) -> Client:
    # RMM's own hook runs before the new resources exist.
    rmm.rmm._initialize = functools.partial(_client.reinitialize, rmm.rmm._initialize)
    atexit.register(_client.detach)  # RMM flushes only a log that it finds on top
    return _client
