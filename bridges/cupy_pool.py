"""A pool over CuPy's `MemoryPool`."""

from __future__ import annotations

import os
from typing import Any

from bridges._clients import libraries, session
from bridges._clients.numba.manager import NumbaManager
from bridges._core.driver import api, graph
from bridges._core.driver.context import gpus
from bridges._core.lane import Usage
from bridges._core.pool import Pool
from bridges._core.streams import LEGACY, Stream
from bridges._sizes import KIB

__all__ = ["CupyNumbaManager", "CupyPool"]


class CupyPool(Pool):
    """Takes blocks from `pool`; by default from the pool that CuPy is using."""

    _name = "cupy"
    _granularity = 512
    _apart_below = 64 * KIB

    def __init__(self, pool: Any = None) -> None:
        cupy = libraries.require("cupy")
        self._cuda = cuda = cupy.cuda
        from bridges._clients import cupy as client

        session.watch()
        super().__init__()
        self._client, self._calls = client, client.unpatched
        self._allocator = client.users_allocator() if pool is None else None
        if self._allocator is cuda.malloc_managed:
            pool = cuda.MemoryPool(cuda.malloc_managed)
        elif pool is None:
            pool = client.pool_behind(self._allocator) or cupy.get_default_memory_pool()
        if not isinstance(pool, cuda.MemoryPool):
            raise TypeError(f"pool must be a cupy.cuda.MemoryPool, not {pool!r}")
        self._pool = pool
        self._after_reset: dict[int, Any] = {}
        self._managed: set[int] = set()
        self._limits: dict[int, tuple[int, int]] = {}  # the user's, and the one that we set
        self._used_by_others: dict[int, int] = {}
        # CuPy keeps a free list for each stream. Ours are idle, so one list does for all streams.
        per_thread = os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0") != "0"
        self._home = LEGACY if per_thread else 0

    def _take(self, nbytes: int, device: int, stream: Stream) -> tuple[int, object]:
        pool, gpu = self._on(device), gpus[device]
        used, limit = self._calls.used_bytes(pool), pool.get_limit()
        if limit and used + nbytes > limit:
            raise MemoryError  # CuPy would collect garbage before we could give up held blocks
        if stream is gpu.stream:  # that stream's free list is ours alone, and takes the tiny blocks
            wanted = stream.handle if nbytes < self._apart_below else self._home
        else:
            wanted = self._home if stream.handle <= LEGACY else stream.handle
        current = self._cuda.get_current_stream()
        try:
            if current.ptr != wanted:
                self._cuda.Stream.from_external(Stream(wanted)).use()
            memory = pool.malloc(nbytes)
        finally:
            if current.ptr != wanted:
                current.use()
        # What CuPy freed into that list itself is ready only in the default stream's order.
        others = used - self._lanes[device].taken_bytes
        unshared = getattr(self._cuda.get_allocator(), "__self__", None) is pool
        if (unshared or others != self._used_by_others.get(device)) and stream is gpu.stream:
            if not graph.is_capturing(0):
                gpu.link(LEGACY, stream.handle)
                self._used_by_others[device] = others
        return memory.ptr, memory

    def _trim(self, device: int) -> None:
        self._client.free_idle(self._on(device))

    def _usage(self, device: int) -> Usage:
        pool = self._on(device)
        reserved, used = self._calls.total_bytes(pool), self._calls.used_bytes(pool)
        return Usage(reserved, used, limit=pool.get_limit() or None)

    def _set_limit(self, device: int, nbytes: int | None) -> None:
        pool = self._on(device)
        theirs, ours = self._limits.get(device, (0, 0))
        if pool.get_limit() != ours:
            theirs = pool.get_limit()
        ours = min(filter(None, (theirs, nbytes)), default=0)
        self._calls.set_limit(pool, ours)
        self._limits[device] = theirs, ours

    def _open(self, device: int) -> None:
        if self._client.is_lost(self._on(device), device):
            managed = device in self._managed
            allocator = self._cuda.malloc_managed if managed else None
            self._after_reset[device] = self._cuda.MemoryPool(allocator)
            self._limits.pop(device, None)

    def _lose(self, device: int) -> None:
        if self._lanes[device].holding.host_visible:
            self._managed.add(device)
        self._client.lose(self._on(device), device)

    def _draws_on(self, source: object) -> bool:
        if source is self._cuda.malloc_managed:
            return source is self._allocator
        return source is self._on(api.current_device())

    def _on(self, device: int) -> Any:
        return self._after_reset.get(device, self._pool)


class CupyNumbaManager(NumbaManager):
    """For `cuda.set_memory_manager`. It installs a CupyPool when Numba first needs memory."""

    _pool_class = CupyPool


_numba_memory_manager = CupyNumbaManager  # what NUMBA_CUDA_MEMORY_MANAGER looks for
