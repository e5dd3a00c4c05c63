"""A pool as the rest of bridges sees it. Users see `Pool`, whose public members are few."""

from __future__ import annotations

import threading
import weakref
from typing import Any

from bridges._policy.allocator import Allocator, Allocators
from bridges._policy.device_pool import DevicePool
from bridges._policy.options import Options, Settings, SourceKind

states: weakref.WeakSet[PoolState] = weakref.WeakSet()


class PoolState(Settings):
    def __init__(self, kind: SourceKind, public: Any = None) -> None:
        super().__init__(kind)
        self.public = public  # The `Pool` that the user holds, if there is one.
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

    def _open(self, device: int) -> Allocator:
        with self._opening:
            allocator = self.allocators.by_device.get(device)
            if allocator is None:
                allocator = self.allocators.by_device[device] = Allocator(DevicePool(self, device))
                allocator.pool.announce()
        return allocator
