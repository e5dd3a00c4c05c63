"""Allocating for the libraries that tell us of a free by its address alone."""

from __future__ import annotations

import weakref
from typing import Any

from bridges._base.interrupts import absorb, finish_first
from bridges._cuda.streams import LEGACY, handle_of
from bridges._pool.allocate import allocate
from bridges._pool.block import Block, Owner, own
from bridges._pool.device import DevicePool
from bridges._pool.source import ANYWHERE
from bridges._pool.state import PoolState
from bridges._pool.uses import expose, move_home
from bridges.errors import StateError


class ByAddress:
    """One library's blocks on one device.

    C++ code may point at these methods without owning them, so this object may have to be kept for
    good. That is why it does not keep its pool alive. It needs no lock, because each step is one
    operation on a dict or a list, and an address is not handed out again until it has left here.
    """

    def __init__(self, pool: PoolState, device: int, library: str, zero: int = LEGACY) -> None:
        self._pool = weakref.ref(pool)
        self._zero = zero  # The stream that this library means by the handle 0.
        self._device = device
        self._library = library
        self._owners: dict[int, Owner] = {}
        # After a reset of the device, a dead buffer and a live one can have the same address. Their
        # frees look alike, so the live block is released by the last of them.
        self._dead: dict[int, list[Owner]] = {}

    def allocate(self, nbytes: int, stream: Any = None) -> int:
        pool = self._device_pool()
        pool.streams.gpu.adopt_thread()  # RMM's own resource would do so in every call.
        home = pool.streams.find(handle_of(stream) or self._zero)
        block = allocate(pool, nbytes, self._library, home)
        if block.ptr:
            dead = self._owners.get(block.ptr)
            if dead is not None:
                self._dead.setdefault(block.ptr, []).append(dead)
            self._owners[block.ptr] = own(block)
        return block.ptr

    def allocate_for_cpp(self, nbytes: int, stream: Any) -> int:
        return finish_first(self.allocate, nbytes, stream)

    def deallocate(self, ptr: Any, nbytes: int = 0, stream: Any = None) -> None:
        """C++ may call this while an exception is on its way. Only a finalizer sets that aside."""
        ptr = ptr if type(ptr) is int else int(ptr)
        if ptr in self._dead:
            try:
                self._dead[ptr].pop()
                return
            except IndexError:
                pass
        owner = self._owners.pop(ptr, None)
        if owner is not None and owner.block is not None and owner.block._region is not None:
            _free_on(owner.block, stream, self._zero)

    def count(self) -> int:
        return len(self._owners)

    def _device_pool(self) -> DevicePool:
        pool = self._pool()
        if pool is None:
            raise StateError(f"this resource of {self._library}'s belongs to a pool that is gone")
        return pool.on(self._device)


def _free_on(block: Block, stream: Any, zero: int) -> None:
    """A free is in the order of the stream that is named with it. With none, it may be any."""
    pool = block._pool
    try:
        if stream is None:
            expose(block, ANYWHERE)
        elif pool.is_open and not pool.frozen:
            move_home(block, pool.streams, pool.streams.find(handle_of(stream) or zero))
    except BaseException as error:
        expose(block, ANYWHERE)
        absorb(error)
