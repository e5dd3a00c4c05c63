"""A pool as the rest of bridges sees it. Users see `Pool`, whose public members are few."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from bridges._base.weak import WeakSet
from bridges._cuda import api, presence
from bridges._pool import settings
from bridges._pool.block import Block
from bridges._pool.device import DevicePool
from bridges._pool.library import registry
from bridges._pool.options import Options, SourceKind

states: WeakSet[PoolState] = WeakSet()


class PoolState:
    """What a pool's devices have in common. A device is opened at its first use, and no sooner."""

    def __init__(self, kind: SourceKind, users_pool: Any = None) -> None:
        self.users_pool = users_pool  # The `Pool` that the user holds, if there is one.
        self.name = kind.name
        self.own = kind  # The one that the pool is named after.
        self.home = kind  # A plain one. It stands by while another is in use.
        self.kind = kind  # The one in use.
        self.is_named = True  # The user chose it by name, so it takes no library's offer.
        self.options = Options()
        self.allocations: dict[int, Block] = {}
        self.callbacks: list[Callable[[int], object]] = []
        # Each is called with a device that has opened, or has changed its source or its limit.
        self.listeners: list[Callable[[DevicePool], None]] = []
        self._opening = threading.RLock()  # This guards additions to `_devices`.
        self._devices: dict[int, DevicePool] = {}
        self._only: DevicePool | None = None  # With one GPU, the driver need not be asked which.
        states.add(self)

    def here(self) -> DevicePool:
        """The pool on the calling thread's device."""
        if self._only is not None:
            return self._only
        pool = self.on(api.current_device())
        if api.device_count == 1:
            self._only = pool
        return pool

    def on(self, device: int) -> DevicePool:
        """The pool on `device`. Its first use there gives that device a context."""
        pool = self._devices.get(device)
        return self._open(device) if pool is None else pool

    def if_open(self, device: int) -> DevicePool | None:
        return self._devices.get(device)

    def opened(self) -> list[DevicePool]:
        """The pool on each device that it has used, in the order of the devices."""
        return [pool for _, pool in sorted(self._devices.copy().items())]

    def in_use(self) -> list[DevicePool]:
        """The pool on each device that has a context, where any library may have allocated."""
        return [self.on(device) for device in api.devices_in_use()]

    def forget(self, device: int) -> None:
        self._devices.pop(device, None)
        self._only = None

    def draws_on(self, thing: object) -> bool:
        return self.kind.draws_on(thing)

    def configure(self, options: Options) -> None:
        self.options = options
        for pool in self.opened():
            settings.configure(pool)

    def kind_for(self, device: int) -> SourceKind:
        return self.kind if self.kind.serves(device) else self.home

    def choose_source(self) -> None:
        """Memory that the user has set up comes first, and then what a library offers."""
        with self._opening:
            if self.is_named or (presence.UNDER_SANITIZER and self.name == "direct"):
                self.kind = self.own
            else:
                offers = [library.offer(self) for library in tuple(registry.values())]
                kinds = [kind for kind in offers if kind is not None]
                users = [kind for kind in (self.home, *kinds) if kind.is_users()]
                self.kind = (users or kinds or [self.home])[0]
            for pool in self.opened():
                settings.follow_kind(pool)

    def _open(self, device: int) -> DevicePool:
        with self._opening:
            pool = self._devices.get(device)
            if pool is None:
                pool = DevicePool(self, device)
                settings.configure(pool)
                self._devices[device] = pool
                pool.announce()
        return pool
