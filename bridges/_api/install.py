"""Choosing a pool and installing it."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import warnings
from collections.abc import Iterable
from typing import Any

from bridges._api import checking
from bridges._base.packages import LIBRARIES, SIMULATOR, parse_libraries, plain, simulated
from bridges._base.sizes import Share, in_bytes, parse_seconds, parse_size
from bridges._checking.guards import Guards
from bridges._cuda import api, presence
from bridges._inspect.search import advice
from bridges._libraries import patches, session
from bridges._pool import borrowed, recovery
from bridges._pool.block import Block
from bridges._pool.device import DevicePool, device_pools
from bridges._pool.installed import installed
from bridges._pool.library import outside, registry, switching
from bridges._pool.pool import Pool, state_of
from bridges._pool.state import PoolState
from bridges._reports.snapshot import Snapshot
from bridges.cupy_pool import CupyPool
from bridges.direct_pool import DirectPool
from bridges.driver_pool import DriverPool
from bridges.errors import StateError
from bridges.rmm_pool import RmmPool
from bridges.torch_pool import TorchPool

POOLS: dict[str, type[Pool]] = {
    "cupy": CupyPool,
    "rmm": RmmPool,
    "torch": TorchPool,
    "driver": DriverPool,
    "direct": DirectPool,
}


class _Unchanged:
    def __repr__(self) -> str:
        return "<unchanged>"


_UNCHANGED: Any = _Unchanged()


class _SimulatorPool(Pool):
    def allocate(self, nbytes: int, *, stream: Any = None) -> Block:
        raise StateError(SIMULATOR)

    def snapshot(self, device: int | None = None) -> Snapshot:
        libraries = {name: outside(SIMULATOR) for name in LIBRARIES}
        return Snapshot("simulator", 0, 0, 0, None, 0, (), libraries)


def install(
    pool: str | Pool = "auto",
    *,
    limit: int | float | str | None = _UNCHANGED,
    process_limit: int | float | str | None = _UNCHANGED,
    libraries: str | Iterable[str] | None = _UNCHANGED,
    stream_safe: bool = _UNCHANGED,
    hold_limit: int | float | str | None = _UNCHANGED,
    release_after: float | str | None = _UNCHANGED,
    fast_launch: bool = _UNCHANGED,
    check: bool = _UNCHANGED,
) -> Pool:
    """Put Numba, CuPy, RMM, cuda.core, Warp and PyTorch on one pool, now or at their import.

    It may be called at any time and repeated; options left out keep their values. If it fails,
    nothing has changed. It does not start CUDA.

    pool: "cupy", "rmm", "torch", "driver", "direct", or a Pool. "auto" keeps the installed pool;
        else it draws on memory that you have set up in CuPy or RMM, on PyTorch's allocator once
        that has started CUDA, on CuPy's pool, or on the driver's: on the first that there is.
    limit: the most that the pool takes from each card: bytes, "8GiB" or "80%". At first None.
    process_limit: the same for the pool, PyTorch's tensors and JAX together. At first None.
    libraries: names of the only ones to attach, each of which must join. At first None, for all.
    stream_safe: whether a freed block waits for the streams that used it. At first True.
    hold_limit: how much may wait so. At first None: 1 GiB, or 1/32 of the card or limit if less.
    release_after: seconds at rest after which idle memory goes back to the card. At first None.
    fast_launch: whether Numba's kernels are launched by our shorter way. At first True.
    check: whether to look for bad indexes and stray writes, which is slow. At first False.
    """
    changes = checked_options(
        pool,
        limit=limit,
        process_limit=process_limit,
        stream_safe=stream_safe,
        hold_limit=hold_limit,
        release_after=release_after,
        fast_launch=fast_launch,
        check=check,
    )
    if libraries is not _UNCHANGED and libraries is not None:
        libraries = parse_libraries(libraries)
    if simulated():
        warnings.warn(f"bridges attached nothing: {SIMULATOR}", RuntimeWarning, stacklevel=2)
        return active_pool()
    presence.check()
    _resume_first()
    new = pool if isinstance(pool, Pool) else _choose(_pool_name(pool))
    to_import: Any = None if libraries is _UNCHANGED else libraries
    session.prepare(state_of(new), to_import, _is_named(pool, new))
    with switching:  # Each call builds on the pool and the options of the one before.
        if isinstance(pool, str):  # Another thread or BRIDGES_POOL may have installed one by now.
            new = _installed(_pool_name(pool)) or new
        names: Any = session.wanted if libraries is _UNCHANGED else libraries
        options = dataclasses.replace(session.options, **changes)
        session.switch(state_of(new), options, names, is_named=_is_named(pool, new), strict=True)
    advice.register()
    if options.wrap is not None:
        checking.begin()
    return new


def checked_options(pool: object = "auto", **given: object) -> dict[str, Any]:
    """Check `install`'s arguments without a GPU. Returns the fields of Options that were given."""
    if not isinstance(pool, Pool):
        _pool_name(pool)
    elif type(pool)._take is Pool._take and type(pool)._source_kind is Pool._source_kind:
        raise TypeError(
            f"a {type(pool).__name__} has no memory to give. Override its _take method, or call "
            "install() with no pool."
        )
    changes = {name: _parsed(name, it) for name, it in given.items() if it is not _UNCHANGED}
    if "check" in changes:
        changes["wrap"] = Guards if changes.pop("check") else None
    return changes


def _parsed(name: str, value: object) -> object:
    if name in ("stream_safe", "fast_launch", "check"):
        if value not in (True, False):
            raise TypeError(f"{name} must be True or False, not {value!r}")
        return bool(value)
    if value is None:
        return None
    if name == "release_after":
        return parse_seconds(value, name)
    size = parse_size(value, name)
    if name != "hold_limit":
        if size in (0, Share(0)):
            raise ValueError(f"a {name} of 0 would allow no allocation; use {name}=None for none")
        if isinstance(value, numbers.Integral):
            parse_size(str(value), name)  # As text, a number that may mean megabytes is refused.
    return size


def _pool_name(pool: object) -> str:
    choices = ", ".join(f'"{name}"' for name in ("auto", *POOLS))
    if not isinstance(pool, str):
        raise TypeError(
            f"pool must be one of {choices}, or a Pool such as CupyPool(memory_pool) or "
            f"RmmPool(resource), not {pool!r}"
        )
    if plain(pool) not in ("auto", *POOLS):
        raise ValueError(f"unknown pool {pool!r}: choose from {choices}")
    return plain(pool)


def _is_named(given: str | Pool, chosen: Pool) -> bool:
    """Whether the user has asked for this pool, now or when it was installed."""
    if isinstance(given, str) and plain(given) != "auto":
        return True
    return state_of(chosen).is_named if chosen is current_pool() else isinstance(given, Pool)


def _installed(name: str) -> Pool | None:
    """The installed pool, if it is of that kind."""
    current = current_pool()
    return current if isinstance(current, POOLS.get(name, Pool)) else None


def _choose(name: str) -> Pool:
    if (current := _installed(name)) is not None:
        return current
    if name != "auto":
        return POOLS[name]()
    if presence.UNDER_SANITIZER:  # A cache would hide the ends of arrays, and their frees.
        return DirectPool()
    try:
        usual: Pool = CupyPool()
    except patches.MISFITS:  # CuPy is missing or broken, and the program may never import it.
        usual = DriverPool()
    if "rmm" not in registry or registry["rmm"].offer(state_of(usual)) is None:
        return usual
    adopting = RmmPool()
    state_of(adopting).home = state_of(usual).home  # That serves if the user's resource goes.
    return adopting


def uninstall() -> None:
    """Give each library its earlier allocator back. Live arrays stay valid."""
    _resume_first()
    session.end()


def _resume_first() -> None:
    """A change of pool needs the driver, and must not be halfway when it waits for room."""
    if api.is_paused:
        api.version()


def current_pool() -> Pool | None:
    """The installed pool, or None."""
    pool = installed.pool
    return None if pool is None else pool.users_pool


def active_pool() -> Pool:
    """The installed pool, or else one that goes straight to the driver."""
    return current_pool() or _stand_in()


def active_state() -> PoolState:
    return state_of(active_pool())


@functools.cache
def _stand_in() -> Pool:
    if simulated():
        return _SimulatorPool()
    api.start()
    pool = DirectPool()
    session.rest(state_of(pool))
    return pool


def trim(keep: int | float | str = 0) -> int | None:
    """Give back all that is held or idle: in the pool, in earlier ones, and in libraries' caches.

    It waits for the GPU. Up to `keep` idle bytes stay with the installed pool on each device; give
    it as you would a limit. Returns the bytes that the cards got back, or None where the installed
    pool cannot tell.
    """
    size = parse_size(keep, "keep")
    if simulated() or api.is_paused or not api.is_started():
        return 0
    session.watch()
    borrowed.drain()
    # The caches come first, since they may hold blocks of ours.
    from_others = [recovery.empty_caches(device) for device in api.devices_in_use()]
    pool = current_pool()
    returned = pool.trim(keep) if pool else 0  # This comes next, since others may share its source.
    for other in device_pools:
        if other.state is not installed.pool:
            kept = in_bytes(size, other.card_bytes) if _shares_the_installed_source(other) else 0
            from_others.append((other.trim(kept) or 0) * other.on_card)
    return None if returned is None else returned + sum(from_others)


def _shares_the_installed_source(earlier: DevicePool) -> bool:
    """If so, what the installed pool keeps is idle in this one too."""
    pools = installed.pool.opened() if installed.pool else []
    stores = [pool.supply.source.store() for pool in pools if pool.device == earlier.device]
    return earlier.supply.source.store() in stores


def snapshot(device: int | None = None) -> Snapshot:
    """How memory stands on `device`, by default the current one."""
    now = active_pool().snapshot(device)
    return now if installed.pool or simulated() else dataclasses.replace(now, pool=None)


def snapshots() -> list[Snapshot]:
    """One for each device that the pool has used."""
    return [snapshot(pool.device) for pool in active_state().opened()]
