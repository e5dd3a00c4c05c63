"""A pool as the rest of bridges sees it. Users see `Pool`, whose public members are few."""

from __future__ import annotations

import threading
from typing import Any

from bridges._cuda import api
from bridges._policy.allocator import Allocator, Allocators
from bridges._policy.device_pool import DevicePool
from bridges._policy.options import Options, Settings, SourceKind
from bridges._policy.release import Releaser
from bridges._weak import WeakSet

states: WeakSet[PoolState] = WeakSet()


class PoolState(Settings):
    def __init__(self, kind: SourceKind, public: Any = None) -> None:
        super().__init__(kind)
        self.public = public  # The `Pool` that the user holds, if there is one.
        self.is_named = True  # The user chose it by name, so it draws on no source but its own.
        self._offered: SourceKind | None = None
        self._releaser = Releaser(self, self._pools_in_use)
        self.allocators = Allocators(self._open)
        self._opening = threading.RLock()  # This guards additions to `allocators`.
        states.add(self)

    def on(self, device: int) -> DevicePool:
        """The pool on `device`. Its first use there gives that device a context."""
        return self.allocators.on(device).pool

    def if_open(self, device: int) -> DevicePool | None:
        allocator = self.allocators.by_device.get(device)
        return None if allocator is None else allocator.pool

    def opened(self) -> list[DevicePool]:
        """The pool on each device that it has used, in the order of the devices."""
        return [allocator.pool for _, allocator in sorted(self.allocators.by_device.copy().items())]

    def draws_on(self, thing: object) -> bool:
        return self.kind.draws_on(thing)

    def configure(self, options: Options) -> None:
        self.options = options
        for pool in self.opened():
            pool.configure()
        self.follow_release_after()

    def follow_release_after(self) -> None:
        if self.options.release_after is None or api.is_started():
            self._releaser.follow_options()

    def offer(self, kind: SourceKind | None) -> None:
        """A library offers its allocator as a better source, or takes the offer back."""
        if (kind is None) != (self._offered is None):
            self._offered = kind
            self.choose_source()

    def choose_source(self) -> None:
        """An offer is taken unless the user has set up the pool's own source."""
        if self.is_named and self.kind.name == self.name:
            return
        with self._opening:
            self.kind = self.home if self.home.is_users() else self._offered or self.home
            for pool in self.opened():
                pool.follow_kind()
        self.follow_release_after()

    def _pools_in_use(self) -> list[DevicePool]:
        """A library's allocator may be in use on a device where we have not allocated yet."""
        for device in filter(api.has_context, range(api.device_count)):
            self.on(device)
        return self.opened()

    def _open(self, device: int) -> Allocator:
        with self._opening:
            allocator = self.allocators.by_device.get(device)
            if allocator is None:
                allocator = self.allocators.by_device[device] = Allocator(DevicePool(self, device))
                allocator.pool.announce()
                self.follow_release_after()
        return allocator
