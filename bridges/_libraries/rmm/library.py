"""RMM, and so cuDF: natively where the pool has an RMM resource, else through a callback."""

from __future__ import annotations

import atexit
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import rmm

from bridges._base.leak import leak
from bridges._base.sizes import pretty
from bridges._cuda import api, presence
from bridges._libraries import patches
from bridges._libraries.by_address import ByAddress
from bridges._libraries.cudf import REPLACE_ALLOCATORS_ON_IMPORT
from bridges._libraries.rmm import source
from bridges._libraries.rmm.recovery import Recovery
from bridges._libraries.rmm.resources import (
    chain,
    is_ours,
    store_of,
    thread,
    users_resource,
)
from bridges._pool.device import DevicePool
from bridges._pool.installed import installed
from bridges._pool.library import Claim, Library, outside, through_us
from bridges._pool.options import SourceKind
from bridges._pool.settings import follow_terms
from bridges._pool.state import PoolState
from bridges._reports.card import LIVE
from bridges._reports.snapshot import LibraryRecord
from bridges.errors import StateError


class _Kept(NamedTuple):
    resource: Any
    device: int
    contents: Callable[[], int]  # This gives 0 once the resource is empty.


class _CallbackResource(rmm.mr.CallbackMemoryResource):
    """Allocates through us. Whoever keeps this resource also keeps its pool."""

    def __init__(self, pool: PoolState, device: int) -> None:
        blocks = ByAddress(pool, device, "rmm")
        functions = blocks.allocate_for_cpp, blocks.deallocate
        leak(functions)  # Buffers in C++ point at the two without owning them.
        super().__init__(*functions)
        self.pool, self.blocks = pool, blocks


class RmmLibrary(Library):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        # This guards a check of RMM's resource together with the change that follows from it.
        self._setting = threading.RLock()
        self.before: dict[int, Any] = {}
        self.ours: dict[int, Any] = {}
        self.native: dict[int, Any] = {}  # The source's own resource, inside `ours`.
        self._serves: PoolState | None = None  # The pool that `ours` draw on.
        self._callbacks: dict[int, Any] = {}
        # C++ may point at a resource of ours without owning it, so each is kept until it is empty.
        self._kept: list[_Kept] = []
        self._adopting = source.kind()._replace(serves=lambda device: bool(users_resource(device)))
        with patches.feature(self, "following rmm.reinitialize()"):
            # RMM's own hook would be called before the new resources exist.
            patches.wrap(rmm.rmm, "_initialize", self._reinitialize)
        atexit.register(self.detach)  # RMM flushes only a log that it finds on top.

    def wrapped(self, device: int) -> bool:
        """Whether the user has put an adaptor over our resource for the present pool."""
        return self._serves is self.pool and self._is_upstream(device)

    def _is_upstream(self, device: int) -> bool:
        _, *upstream = chain(rmm.mr.get_per_device_resource(device))
        return self.ours.get(device) in upstream

    def offer(self, pool: PoolState) -> SourceKind | None:
        """Only a resource of the user's is offered. A pool of RMM's doubles and never shrinks.

        One that is set after `install()` is for RMM alone, unless cuDF would have put CuPy and
        Numba on it.
        """
        is_for_all = any(name in sys.modules for name in REPLACE_ALLOCATORS_ON_IMPORT)
        is_wanted = is_for_all or pool.name == "rmm" or pool is not installed.pool
        return self._adopting if is_wanted and self._adopting.is_users() else None

    def empty_cache(self, device: int) -> int:
        self._drop_empty_resources()
        return 0

    def would_lose(self, pool: PoolState) -> bool:
        return bool(self._dropped_by(pool))

    def _dropped_by(self, pool: PoolState) -> dict[int, Any]:
        """The user's resources that `pool` does not draw on, by device."""
        theirs = {device: users_resource(device) for device in self._unwrapped()}
        return {d: mr for d, mr in theirs.items() if mr is not None and not pool.draws_on(mr)}

    def _unwrapped(self) -> list[int]:
        return [device for device in range(presence.most_devices()) if not self.wrapped(device)]

    def attach(self, pool: PoolState) -> None:
        pool.choose_source()  # The user may have given RMM a resource that the pool can adopt.
        for device, theirs in self._dropped_by(pool).items():
            raise StateError(
                f"RMM's resource on GPU {device} was set to a {type(theirs).__name__}, which "
                f'this {pool.name} pool would drop. Use install("rmm") to share it; '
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
            if api.is_started() and (api.device_count == 1 or api.has_context(device)):
                with pool.on(device).working():
                    self.serve(pool.on(device))  # `join` would, but the limit is checked next.
        for device_pool in pool.opened():
            if trouble := self._limit_trouble(device_pool):
                warnings.warn(f"rmm {trouble}", RuntimeWarning, stacklevel=2)

    def detach(self) -> None:
        with self._setting:
            self._restore_resources()
            if not self.ours:
                self._serves = None

    def _restore_resources(self) -> None:
        # Under a user's adaptor, ours must stay, and is remembered in case we come back.
        for device in [device for device in self.ours if not self._is_upstream(device)]:
            if rmm.mr.get_per_device_resource(device) is self.ours[device]:
                rmm.mr.set_per_device_resource(device, self.before[device])
            for state in (self.before, self.ours, self._callbacks, self.native):
                state.pop(device, None)
        self._drop_empty_resources()

    def status(self, pool: PoolState, device: int) -> LibraryRecord:
        current = rmm.mr.get_per_device_resource(device)
        if self.ours.get(device) not in chain(current):
            name = type(current).__name__
            return outside(f"it has left: its resource was set to a {name} after install()")
        if device not in self.native:
            return through_us(pool)
        reason = self._limit_trouble(pool.on(device)) or "allocates natively"
        return LibraryRecord(shared=True, stream_safe=False, recovers=True, reason=reason)

    def _limit_trouble(self, pool: DevicePool) -> str:
        """A new limit takes a new resource, which cannot be put under the user's adaptor."""
        if pool.device not in self.native:
            return ""
        earlier = pool.usage().limit
        if earlier == pool.limit:
            return ""
        return (
            ("is not bound by the limit" if earlier is None else f"keeps to {pretty(earlier)}")
            + ", because its resource cannot be replaced under an adaptor (rmm.statistics adds "
            "one) or in a callback. Set the limit first, or call install() again afterwards."
        )

    def serve(self, pool: DevicePool) -> None:
        device, state = pool.device, self.pool
        if state is None or getattr(thread, "recovering", False):
            return
        if not is_ours(rmm.mr.get_per_device_resource(device)):
            return
        follow_terms(pool)
        native = _native_resource(pool)
        with self._setting:  # Another thread may have uninstalled the pool meanwhile.
            if self._serves is pool.state and is_ours(rmm.mr.get_per_device_resource(device)):
                self._use(state, device, native)

    def _use(self, state: PoolState, device: int, native: Any) -> None:
        if native is None:
            self._use_callback(state, device)
        elif native is not self.native.get(device):
            recovery = Recovery(state, device, native)
            resource = rmm.mr.FailureCallbackResourceAdaptor(native, recovery)
            if isinstance(self.before[device], rmm.mr.StatisticsResourceAdaptor):
                # `rmm.statistics` looks for this adaptor on top.
                resource = rmm.mr.StatisticsResourceAdaptor(resource)
            self._kept.append(
                _Kept(resource, device, lambda: native.allocation_counts.current_bytes)
            )
            self._set(device, resource)
            self.native[device] = native

    def forget(self, device: int) -> None:
        # An earlier pool's resource may live on in its buffers, and would free its slabs with them.
        leak([each.resource for each in self._kept if each.device == device])
        if self.pool is not None and is_ours(rmm.mr.get_per_device_resource(device)):
            self._use_callback(self.pool, device)

    def claims(self, device: int) -> list[Claim]:
        pool = self.pool.if_open(device) if self.pool else None
        sources = pool.supply.sources() if pool else ()
        found = [
            Claim(each.store(), "live: rmm", each.bytes_through_rmm(), kind=LIVE)
            for each in sources
            if hasattr(each, "bytes_through_rmm")
        ]
        resources = rmm.mr.get_per_device_resource(device), self.before.get(device)
        theirs = {store_of(resource) for resource in resources if not is_ours(resource)}
        for store in theirs - {each.store() for each in sources}:
            if hasattr(store, "pool_size"):  # It cannot say how much of that is idle.
                size = store.pool_size()
                found.append(Claim(store, "RMM's memory outside the pool", size, size))
        return found

    def _use_callback(self, pool: PoolState, device: int) -> None:
        if device not in self._callbacks:
            resource = self._callbacks[device] = _CallbackResource(pool, device)
            self._kept.append(_Kept(resource, device, resource.blocks.count))
        self._set(device, self._callbacks[device])
        self.native.pop(device, None)

    def _set(self, device: int, resource: Any) -> None:
        rmm.mr.set_per_device_resource(device, resource)
        self.ours[device] = resource
        self._drop_empty_resources()

    def _drop_empty_resources(self) -> None:
        with self._setting:
            in_use = [*self.ours.values(), *self._callbacks.values()]
            self._kept = [each for each in self._kept if each.resource in in_use or each.contents()]

    def watch_accelerator(self, module: Any) -> None:
        with patches.feature(self, f"leaving {module.__name__} its managed memory"):
            patches.wrap(module, "install", self._start_accelerator)

    def _start_accelerator(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """It sets up managed memory only over RMM's default resource, so ours steps aside."""
        if self.pool is not None:
            self.detach()
        self._reinitialize(original, *args, **kwargs)

    def _reinitialize(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Make way for the resources that `original` sets, then adopt them if the pool can."""
        pool = self.pool
        for device_pool in pool.opened() if pool else ():
            device_pool.trim()
        try:
            original(*args, **kwargs)
        finally:
            if pool is not None:
                self.join(pool)


def _native_resource(pool: DevicePool) -> Any:
    """One through which RMM reaches the source without calling Python, within the limit."""
    get_resource = getattr(pool.source, "rmm_resource", None)
    # RMM's own limit could not follow PyTorch's share, and its own blocks would have no guards.
    if pool.supply.budget is not None or pool.supply.wrapper is not None:
        return None
    if pool.limit is not None and (
        pool.usage().limit is None or pool.supply.has_memory_elsewhere()
    ):
        return None
    return get_resource and get_resource()
