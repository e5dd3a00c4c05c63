"""Setting CuPy's allocator, and making its default pool answer for the shared one."""

from __future__ import annotations

import functools
import gc
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import cupy

from bridges._base.instances import Instances
from bridges._cuda import api
from bridges._cuda.context import gpus
from bridges._libraries import patches
from bridges._libraries.cudf import may_replace_rmm
from bridges._libraries.cupy import hooks, memory_pools, streams
from bridges._libraries.cupy.allocator import CupyAllocator
from bridges._libraries.cupy.memory_pools import MemoryPool, free_idle, is_lost, pool_behind
from bridges._pool import figures
from bridges._pool.device import DevicePool
from bridges._pool.library import Claim, Library, outside, registry, through_us
from bridges._pool.settings import configure
from bridges._pool.state import PoolState
from bridges._reports.snapshot import LibraryRecord
from bridges.errors import StateError


def users_allocator() -> Any:
    """CuPy's allocator, or the one that ours replaced."""
    allocator, library = cupy.cuda.get_allocator(), registry.get("cupy")
    if isinstance(getattr(allocator, "__self__", None), CupyAllocator):
        return getattr(library, "before", None)
    return allocator


class CupyLibrary(Library):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.before: Any = None
        self._ours: Any = None
        self._streams = Instances(cupy.cuda.Stream)
        self._patches = {
            call: patches.Patch(MemoryPool, call) for call in memory_pools.PATCHED_CALLS
        }
        with patches.feature(self, "following its current streams"):
            streams.watch()
        with patches.feature(self, patches.CAPTURES):
            base = cupy.cuda.stream._BaseStream
            patches.watch_captures(base, "begin_capture", "end_capture", lambda stream: stream)
        with patches.feature(self, "calling its memory hooks"):
            hooks.watch()

    def attach(self, pool: PoolState) -> None:
        theirs = users_allocator()
        behind = pool_behind(theirs)
        self._check_that_nothing_is_dropped(pool, theirs)
        ours = self._ours or CupyAllocator(pool).allocate
        try:
            cupy.cuda.set_allocator(ours)
        except ValueError as error:
            raise StateError("call install() outside cupy.cuda.using_allocator()") from error
        self.before, self._ours = theirs, ours
        for call, patch in self._patches.items():
            patch.apply(self._answering_for_the_pool(call))
        if behind and not pool.home.draws_on(behind) and api.is_started():
            if api.has_context(api.current_device()):
                free_idle(behind)  # Nothing will allocate from it again.

    def detach(self) -> None:
        for patch in self._patches.values():
            patch.undo()
        if self._ours is not None and cupy.cuda.get_allocator() is self._ours:
            cupy.cuda.set_allocator(self.before)
        self._ours = None
        for pool in self.pool.opened() if self.pool else ():
            if pool.library_limit is not None:
                pool.library_limit = None
                configure(pool)

    def status(self, pool: PoolState, device: int) -> LibraryRecord:
        allocator = cupy.cuda.get_allocator()
        if allocator is self._ours:
            return through_us(pool)
        return outside(f"it has left: its allocator was set to {allocator!r} after install()")

    def serve(self, pool: DevicePool) -> None:
        """Where CuPy's default pool is not the source, its limit becomes one of ours."""
        default, limit = cupy.get_default_memory_pool(), None
        if not pool.kind.draws_on(default) and pool_behind(self.before) in (default, None):
            limit = memory_pools.unpatched.get_limit(default) or None
        if pool.library_limit != limit:
            pool.library_limit = limit
            configure(pool)

    def forget(self, device: int) -> None:
        self._streams.leave_out([stream for _, stream in self.streams(device)])
        with gpus[device].current():
            for memory_pool in _own_pools():
                memory_pools.lose(memory_pool)

    def empty_cache(self, device: int) -> int:
        _clear_fft_plans()
        pool, returned = self.pool and self.pool.if_open(device), 0
        for memory_pool in _own_pools():
            if not (pool and _is_a_source(memory_pool, pool)):  # A source is trimmed with the pool.
                returned += memory_pools.unpatched.total_bytes(memory_pool)
                free_idle(memory_pool)
                returned -= memory_pools.unpatched.total_bytes(memory_pool)
        return max(0, returned)

    def streams(self, device: int) -> list[tuple[int, object]]:
        """A program can launch on a stream without ever making it current."""
        own = filter(streams.is_owner, self._streams.find())
        return [(each.ptr, each) for each in own if each.device_id == device]

    def claims(self, device: int) -> list[Claim]:
        calls, names = memory_pools.unpatched, ("CuPy's arrays outside the pool", "CuPy's cache")
        return [
            Claim(each, names[0], calls.used_bytes(each), calls.total_bytes(each), names[1])
            for each in {*_own_pools(), pool_behind(cupy.cuda.get_allocator())} - {None}
            if not is_lost(each)
        ]

    def _check_that_nothing_is_dropped(self, pool: PoolState, theirs: Any) -> None:
        behind = pool_behind(theirs)
        is_rmms = getattr(theirs, "__module__", "") == "rmm.allocators.cupy"
        if not (
            behind is cupy.get_default_memory_pool()
            or (is_rmms and may_replace_rmm(pool))
            or any(map(pool.draws_on, (theirs, getattr(theirs, "__self__", None))))
            or is_lost(behind)
            or (pool.name == "torch" and not is_rmms and _is_written_in_python(theirs))
        ):
            share = 'install("rmm")' if is_rmms else behind and "install(CupyPool(that_pool))"
            if _is_written_in_python(theirs) and not is_rmms:
                share = 'install("torch"), if it takes its memory from PyTorch,'
            raise StateError(
                f"CuPy's allocator was set to {theirs!r}, which this {pool.name} pool would drop. "
                + (f"Use {share} to share its memory; or leave" if share else "Leave")
                + ' "cupy" out of libraries=; or first call '
                "cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)."
            )

    def _answering_for_the_pool(self, call: str) -> Callable[..., Any]:
        """A MemoryPool method that answers for the shared pool, where the object stands for it.

        The class is patched, and not the default pool replaced, because programs keep the pool
        object from before `install()`.
        """
        original = getattr(memory_pools.unpatched, call)

        @functools.wraps(original)
        def method(memory_pool: Any, *args: Any, **kwargs: Any) -> Any:
            skipped = call == "free_all_blocks" and is_lost(memory_pool)
            result = None if skipped else original(memory_pool, *args, **kwargs)
            pool = self.pool.if_open(api.current_device()) if self.pool else None
            if pool is None:
                return result
            is_source = _is_a_source(memory_pool, pool)
            if not is_source and memory_pool is not cupy.get_default_memory_pool():
                return result
            if call == "free_all_blocks":
                _free_all_blocks(pool)
            elif call == "set_limit":
                self.serve(pool)
            elif call == "get_limit":
                return min(filter(None, (result, pool.limit)), default=0)
            else:
                return _figure(call, pool, None if is_source else memory_pool)
            return None

        return method


def _is_a_source(memory_pool: Any, pool: DevicePool) -> bool:
    return any(getattr(source, "pool", None) is memory_pool for source in pool.supply.sources())


def _is_written_in_python(allocator: Any) -> bool:
    """That is how pytorch-pfn-extras and Thinc put CuPy on PyTorch's allocator.

    CuPy's classes do not show the function that they were given, so the collector is asked.
    """
    parts = [allocator]
    if owner := getattr(allocator, "__self__", None):
        parts += gc.get_referents(owner)
        parts += [value for part in parts if type(part) is dict for value in part.values()]
    return any(isinstance(part, types.FunctionType) for part in parts)


def _clear_fft_plans() -> None:
    """Each thread has a cache of its own, and CuPy keeps no list of them."""
    caches = [cupy.fft.config.get_plan_cache()]
    if "cupy.cuda.cufft" in sys.modules and threading.active_count() > 1:
        caches = [thing for thing in gc.get_objects() if type(thing) is type(caches[0])] or caches
    for cache in caches:
        # Destroying a plan lets other threads run, so none is destroyed until the cache is whole
        # again. A plan that a thread is using lives on through that thread's reference.
        plans = [node.plan for _, node in cache]
        if plans:  # Clearing also collects all garbage, which is slow.
            cache.clear()
        del plans


def _own_pools() -> list[Any]:
    pools = cupy.get_default_memory_pool(), pool_behind(users_allocator())
    return [memory_pool for memory_pool in pools if memory_pool is not None]


def _free_all_blocks(pool: DevicePool) -> None:
    """People call this in every step, to make room for PyTorch. That must not cost it its cache."""
    pool.drain()
    usage = pool.usage()
    ours = usage.idle_bytes() - usage.also_idle
    if ours < min(usage.also_idle, pool.surplus.for_keepers):
        pool.call_held(pool.source.leave_idle_to_library)
        pool.call_held(pool.supply.trim_others)
    else:
        pool.trim()


def _figure(call: str, pool: DevicePool, beside: Any) -> int:
    """`beside` is CuPy's default pool if that is not a source. It may have arrays from earlier."""
    earlier = 0 if beside is None else getattr(memory_pools.unpatched, call)(beside)
    if call == "used_bytes":
        return earlier + figures.used_bytes(pool)
    usage = pool.usage()
    total = usage.reserved or usage.used or pool.supply.taken_bytes()
    return earlier + total - (figures.used_bytes(pool) if call == "free_bytes" else 0)
