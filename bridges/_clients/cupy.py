"""CuPy: its allocator, and the calls on its memory pool that users rely on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import cupy

from bridges._clients import patches
from bridges._core import captures
from bridges._core.client import Client, may_replace_rmm, outside, through_us
from bridges._core.driver import api
from bridges._core.driver.api import current_device
from bridges._core.driver.context import gpus
from bridges._core.lane import Lane
from bridges._core.lifetime import leak
from bridges._core.pool import Pool
from bridges._reports.snapshot import LibraryRecord
from bridges.errors import StateError

MemoryPool, MemoryPointer = cupy.cuda.MemoryPool, cupy.cuda.MemoryPointer

_POOL_CALLS = ("free_all_blocks", "used_bytes", "free_bytes", "total_bytes", "set_limit")
unpatched = SimpleNamespace(**{name: vars(MemoryPool)[name] for name in _POOL_CALLS})


class SharedMemory(cupy.cuda.UnownedMemory):
    """A block of ours, as CuPy sees it."""

    __slots__ = ()

    def __del__(self) -> None:
        self._owner._drop()

    def __getattr__(self, name: str) -> Any:
        # Over managed memory, CuPy's own pool gives its memory objects `prefetch` and `advise`.
        chunk = self._owner._chunk
        return getattr(getattr(chunk and chunk.handle, "mem", self._owner), name)


def _allocator_for(pool: Pool) -> Callable[[int], Any]:
    lanes = pool._lanes

    def bridges_allocator(nbytes: int) -> Any:
        device = 0 if api.device_count == 1 else current_device()
        block = lanes[device].take(nbytes, "cupy")
        return MemoryPointer(SharedMemory(block.ptr, nbytes, block, device), 0)

    return bridges_allocator


def users_allocator() -> Any:
    """CuPy's allocator, or the one that ours replaced."""
    allocator = cupy.cuda.get_allocator()
    if getattr(allocator, "__name__", "") == "bridges_allocator":
        return _client.before
    return allocator


def pool_behind(allocator: Any) -> Any:
    """The MemoryPool whose `malloc` this is, if any."""
    owner = getattr(allocator, "__self__", None)
    return owner if isinstance(owner, MemoryPool) else None


def is_lost(memory_pool: Any, device: int) -> bool:
    return (memory_pool, device) in _lost


def free_idle(memory_pool: Any) -> None:
    if not is_lost(memory_pool, current_device()):
        unpatched.free_all_blocks(memory_pool)


def lose(memory_pool: Any, device: int) -> None:
    """The device is about to be reset. What the pool has out would come back as stale addresses."""
    free_idle(memory_pool)
    if unpatched.total_bytes(memory_pool):
        leak(memory_pool)
        _lost.append((memory_pool, device))


_lost: list[tuple[Any, int]] = []


class CupyClient(Client):
    before: Any = None
    _ours: Any = None

    def attach(self, pool: Pool) -> None:
        theirs = users_allocator()
        behind = pool_behind(theirs)
        is_rmms = getattr(theirs, "__module__", "") == "rmm.allocators.cupy"
        if not (
            behind is cupy.get_default_memory_pool()
            or (is_rmms and may_replace_rmm(pool))
            or any(map(pool._draws_on, (theirs, getattr(theirs, "__self__", None))))
            or is_lost(behind, current_device())
        ):
            share = 'install("rmm")' if is_rmms else behind and "install(CupyPool(that_pool))"
            raise StateError(
                f"CuPy's allocator was set to {theirs!r}, which this {pool._name} pool would drop. "
                + (f"Use {share} to share its memory; or leave" if share else "Leave")
                + ' "cupy" out of libraries=; or first call '
                "cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)."
            )
        ours = self._ours or _allocator_for(pool)
        try:
            cupy.cuda.set_allocator(ours)
        except ValueError as error:
            raise StateError("call install() outside cupy.cuda.using_allocator()") from error
        self.before, self._ours = theirs, ours
        for name in _POOL_CALLS:
            patches.replace(MemoryPool, name, _truthful(name))
        if behind and not pool._draws_on(behind) and api.has_context(current_device()):
            free_idle(behind)  # nothing will allocate from it again

    def detach(self) -> None:
        for name in _POOL_CALLS:
            patches.replace(MemoryPool, name, getattr(unpatched, name))
        if self._ours is not None and cupy.cuda.get_allocator() is self._ours:
            cupy.cuda.set_allocator(self.before)
        self._ours = None
        pool, self.pool = self.pool, None
        for lane in tuple(pool._lanes.values() if pool else ()):
            if lane.library_limit is not None:
                lane.library_limit = None
                lane.configure()

    def status(self, pool: Pool, device: int) -> LibraryRecord:
        allocator = cupy.cuda.get_allocator()
        if allocator is self._ours:
            return through_us(pool)
        return outside(f"it has left: its allocator was set to {allocator!r} after install()")

    def serve(self, lane: Lane) -> None:
        default = cupy.get_default_memory_pool()
        if not lane.pool._draws_on(default) and pool_behind(self.before) in (default, None):
            lane.library_limit = default.get_limit() or None
            lane.configure()

    def forget(self, device: int) -> None:
        with gpus[device].current():
            for memory_pool in _own_pools():
                lose(memory_pool, device)

    def empty_cache(self) -> None:
        cupy.fft.config.get_plan_cache().clear()
        for memory_pool in _own_pools():
            free_idle(memory_pool)


def _own_pools() -> list[Any]:
    pools = cupy.get_default_memory_pool(), pool_behind(users_allocator())
    return [memory_pool for memory_pool in pools if memory_pool is not None]


def _truthful(name: str) -> Callable[..., Any]:
    """A MemoryPool method that answers for the shared pool where the object stands for it.

    The class is patched, and not the default pool replaced, because programs keep the pool object
    from before `install()`.
    """
    original = getattr(unpatched, name)

    @functools.wraps(original)
    def method(memory_pool: Any, *args: Any, **kwargs: Any) -> Any:
        unsafe = name == "free_all_blocks" and is_lost(memory_pool, current_device())
        result, pool = None if unsafe else original(memory_pool, *args, **kwargs), _client.pool
        lane = None if pool is None else pool._lanes.get(current_device())
        if lane is None:
            return result
        supplies = lane.pool._draws_on(memory_pool)
        if not supplies and memory_pool is not cupy.get_default_memory_pool():
            return result
        if name == "free_all_blocks":
            lane.trim()
        elif name == "set_limit":
            _client.serve(lane)
        else:
            return (result or 0) + _correction(name, lane, supplies)
        return None

    return method


def _correction(name: str, lane: Lane, supplies: bool) -> int:
    used, total = -lane.held_bytes(), 0
    if not supplies:
        with lane.working():
            usage = lane.usage()
        used += usage.used or lane.taken_bytes
        total = usage.reserved or usage.used or lane.taken_bytes
    return {"used_bytes": used, "total_bytes": total, "free_bytes": total - used}[name]


_client = CupyClient()


def make_client(name: str) -> Client:
    patches.watch_captures(cupy.cuda.stream._BaseStream, "begin_capture", lambda stream: stream)
    captures.current_streams[name] = cupy.cuda.get_current_stream
    return _client
