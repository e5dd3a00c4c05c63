"""A pool over CuPy's `MemoryPool`."""

from __future__ import annotations

import os
from typing import Any

from bridges import _libraries as libraries
from bridges._clients import session
from bridges._clients.plugin import InstallingManager
from bridges._cuda import api, graphs
from bridges._cuda.context import gpus
from bridges._cuda.streams import LEGACY, Stream
from bridges._engine.source import Region, Source, Terms, Usage
from bridges._interop.cupy_streams import as_cupy_stream
from bridges._policy.options import SourceKind
from bridges._policy.pool import Pool
from bridges._policy.slabs import SlabSource
from bridges._sizes import KIB

__all__ = ["CupyNumbaManager", "CupyPool"]

_TINY = 64 * KIB


class CupyPool(Pool):
    """Takes blocks from `pool`; by default from the pool that CuPy is using."""

    def __init__(self, pool: Any = None) -> None:
        self._cuda = cuda = libraries.require("cupy").cuda
        from bridges._clients.cupy import client, memory_pools

        session.watch()
        self._allocator = client.users_allocator() if pool is None else None
        if self._allocator is cuda.malloc_managed:
            pool = cuda.MemoryPool(cuda.malloc_managed)
        elif pool is None:
            default = libraries.require("cupy").get_default_memory_pool()
            pool = memory_pools.pool_behind(self._allocator) or default
        if not isinstance(pool, cuda.MemoryPool):
            raise TypeError(f"pool must be a cupy.cuda.MemoryPool, not {pool!r}")
        self._given, self._memory_pools = pool, memory_pools
        self._is_users = pool is not libraries.require("cupy").get_default_memory_pool()
        self._sources: dict[int, _CupySource] = {}
        super().__init__()

    def _source_kind(self) -> SourceKind:
        return SourceKind("cupy", self._open, self._draws_on, lambda: self._is_users)

    def _open(self, device: int) -> Source:
        before = self._sources.get(device)
        pool = before.pool if before else self._given
        if self._memory_pools.is_lost(pool):  # After `cuda.close()`, a new one takes its place.
            managed = before is not None and before.host_visible
            pool = self._cuda.MemoryPool(self._cuda.malloc_managed if managed else None)
        self._sources[device] = _CupySource(device, pool, self._cuda, self._memory_pools)
        return self._sources[device]

    def _draws_on(self, thing: object) -> bool:
        if thing is self._cuda.malloc_managed:
            return thing is self._allocator
        source = self._sources.get(api.current_device()) if self._sources else None
        return thing is (source.pool if source else self._given)


class _CupySource(SlabSource):
    def __init__(self, device: int, pool: Any, cuda: Any, memory_pools: Any) -> None:
        super().__init__(device, "cupy", granularity=512)
        self.pool, self._cuda, self._memory_pools = pool, cuda, memory_pools
        self._calls = memory_pools.unpatched
        self._users_limit = self._our_limit = 0
        self._used_by_others: int | None = None
        # CuPy keeps a free list for each stream. What we give back is idle, so one list does for
        # all streams, and we choose the one that CuPy's own default stream uses.
        per_thread = os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0") != "0"
        self._shared_list = LEGACY if per_thread else 0

    def take_shared(self, nbytes: int, stream: Stream) -> Region:
        gpu, pool = gpus[self.device], self.pool
        used, limit = self._calls.used_bytes(pool), self._calls.get_limit(pool)
        if limit and used + nbytes > limit:
            raise MemoryError  # CuPy would collect garbage before we could give up held blocks.
        if stream is not gpu.stream:
            own_list = stream.handle > LEGACY
            memory = self._malloc(nbytes, stream.handle if own_list else self._shared_list)
            return Region(self, memory.ptr, nbytes, memory)
        # The list of our own stream takes the tiny blocks, so that they never split a large slab.
        apart = nbytes < _TINY
        memory = self._malloc(nbytes, stream.handle if apart else self._shared_list)
        # What CuPy freed into the shared list itself is ready only in the default stream's order.
        others = used - self.taken_bytes
        cupy_calls_it = getattr(self._cuda.get_allocator(), "__self__", None) is pool
        if (cupy_calls_it or others != self._used_by_others) and not graphs.is_capturing(0):
            gpu.link(LEGACY, stream.handle)
            self._used_by_others = others
        return Region(self, memory.ptr, nbytes, memory, apart)

    def take_from(self, nbytes: int, free_list: Stream) -> Region:
        memory = self._malloc(nbytes, free_list.handle)
        return Region(self, memory.ptr, nbytes, memory)

    def free_idle_slabs(self) -> None:
        self._memory_pools.free_idle(self.pool)

    def usage(self) -> Usage:
        reserved, used = self._calls.total_bytes(self.pool), self._calls.used_bytes(self.pool)
        limit, by_others = self._calls.get_limit(self.pool) or None, used - self.taken_bytes
        return Usage(reserved, used, limit=limit, activity=by_others)

    def store(self) -> object:
        return self.pool

    def follow(self, terms: Terms) -> Source:
        """CuPy is told the limit too, since it can keep to it before it grows."""
        limit, before, self.terms = terms.limit, self.terms.limit, terms
        if limit == before:
            return self
        if self._calls.get_limit(self.pool) != self._our_limit:
            self._users_limit = self._calls.get_limit(self.pool)
        self._our_limit = min(filter(None, (self._users_limit, limit)), default=0)
        self._calls.set_limit(self.pool, self._our_limit)
        return self

    def close(self) -> None:
        super().close()
        self.follow(self.terms._replace(limit=None))
        self._memory_pools.lose(self.pool)

    def _malloc(self, nbytes: int, free_list: int) -> Any:
        current = self._cuda.get_current_stream()
        if current.ptr == free_list:
            return self.pool.malloc(nbytes)
        try:
            as_cupy_stream(Stream(free_list)).use()
            return self.pool.malloc(nbytes)
        finally:
            current.use()


class CupyNumbaManager(InstallingManager):
    """For `cuda.set_memory_manager`. It installs a CupyPool when Numba first needs memory."""

    _pool_class = CupyPool


_numba_memory_manager = CupyNumbaManager  # This is what NUMBA_CUDA_MEMORY_MANAGER looks for.
