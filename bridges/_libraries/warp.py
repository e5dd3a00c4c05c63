"""NVIDIA Warp: the pool stands in for its stream-ordered allocator.

`set_cuda_allocator` would start CUDA, and would replace whatever the program chooses later, such as
plain memory for an IPC handle. So we answer where Warp looks that setting up.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from bridges._base.interrupts import absorb
from bridges._cuda import api, graphs
from bridges._cuda.streams import LEGACY, handle_of
from bridges._libraries import patches
from bridges._pool.allocate import allocate
from bridges._pool.block import Block, Owner, own
from bridges._pool.library import Library, through_us
from bridges._pool.source import ANYWHERE
from bridges._pool.state import PoolState
from bridges._pool.uses import after_use, expose, move_home
from bridges._reports.snapshot import LibraryRecord


class _Allocator:
    """Serves one of Warp's devices. Warp makes its context current around each call."""

    def __init__(self, pool: PoolState, device: Any) -> None:
        api.start()
        self._pool, self._device = pool, device
        self._theirs = device.mempool_allocator
        self._is_tracking = getattr(device.runtime.core, "wp_alloc_tracker_is_enabled", bool)
        self._live: dict[int, Owner] = {}

    def allocate(self, nbytes: int) -> int:
        stream = handle_of(self._device.stream) or LEGACY
        # In a capture Warp makes nodes of the graph. Its tracker sees only its own allocations.
        if graphs.is_capturing(stream) or self._is_tracking():
            return int(self._theirs.allocate(nbytes))
        pool = self._pool.on(self._device.ordinal)
        home = pool.streams.find(LEGACY if pool.streams.gpu.is_blocking(stream) else stream)
        block = allocate(pool, nbytes, "warp", home)
        self._live[block.ptr] = own(block)
        return block.ptr

    def deallocate(self, ptr: int, nbytes: int) -> None:
        owner = self._live.pop(ptr, None)
        if owner is None:
            self._theirs.deallocate(ptr, nbytes)
        elif (block := owner.block) and block._pool.is_open and not block._pool.frozen:
            try:
                self._order_the_free(block)
            except BaseException as error:
                expose(block, ANYWHERE)
                absorb(error)

    def _order_the_free(self, block: Block) -> None:
        """Warp frees on the default stream, which comes after all its blocking streams."""
        streams, device = block._pool.streams, self._device
        with streams.gpu.working():
            for stream in {handle_of(each) or LEGACY for each in (device.stream, *device.captures)}:
                # Asking for the flags of a stream would break its capture.
                if graphs.is_capturing(stream) or not streams.gpu.is_blocking(stream):
                    after_use([block], streams, streams.find(stream))
            if graphs.is_capturing(LEGACY):
                expose(block, ANYWHERE)
            else:
                streams.gpu.join_blocking_streams()
                move_home(block, streams, streams.legacy)


class WarpLibrary(Library):
    optional = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._warp: Any = sys.modules["warp"]
        if not hasattr(self._warp, "set_cuda_allocator"):
            raise LookupError("it takes an allocator only from version 1.13 on")
        self._allocators: dict[int, _Allocator] = {}
        patches.wrap(self._warp.Device, "get_allocator", self._get_allocator)
        patches.wrap(self._warp, "set_mempool_access_enabled", self._set_access)

    def attach(self, pool: PoolState) -> None:
        """`_get_allocator` goes by `self.pool`."""

    def detach(self) -> None:
        self._allocators = {}  # Each array keeps the allocator that it came from.

    def status(self, pool: PoolState, device: int) -> LibraryRecord:
        return through_us(pool)

    def _get_allocator(
        self, original: Callable[..., Any], device: Any, *args: Any, **kwargs: Any
    ) -> Any:
        theirs, pool = original(device, *args, **kwargs), self.pool
        is_default = device.is_cuda and device.is_primary and theirs is device.mempool_allocator
        if pool is None or not is_default:
            return theirs
        ours = self._allocators.get(device.ordinal)
        return ours or self._allocators.setdefault(device.ordinal, _Allocator(pool, device))

    def _set_access(
        self, original: Callable[..., Any], target_device: Any, peer_device: Any, enable: bool
    ) -> None:
        """That opens only the driver's pool to the peer, and our blocks may lie elsewhere."""
        original(target_device, peer_device, enable)
        if enable and self.pool is not None:
            self._warp.set_peer_access_enabled(target_device, peer_device, True)
