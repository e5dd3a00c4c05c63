"""Choosing the engine in which borrowed memory waits for its fence.

That is the installed pool's, so that one hold limit covers both kinds of memory. Where that pool
holds nothing, or there is none, each device has an engine for borrowed memory alone.
"""

from __future__ import annotations

from bridges._cuda.context import gpus
from bridges._engine.borrowed import BorrowedSource
from bridges._engine.engine import Engine
from bridges._guarded import Guarded
from bridges._policy.options import Options
from bridges._policy.state import PoolState

_guard = Guarded()  # Its lock guards changes to the three below.
_pool: PoolState | None = None
_own_engines: dict[int, Engine] = {}
_sources: dict[tuple[int, bool], BorrowedSource] = {}


def source_for(device: int, host_visible: bool) -> BorrowedSource:
    source = _sources.get((device, host_visible))
    return _guard.locked(_add_source, device, host_visible) if source is None else source


def follow(pool: PoolState | None) -> None:
    """`pool` is now the installed one, or has new options."""
    global _pool
    _pool = pool
    if pool is not None and _choose_again not in pool.listeners:
        pool.listeners.append(_choose_again)
    _choose_again(None)


def forget(device: int) -> None:
    """The device is about to be reset, so no owner of its memory may be dropped any more."""
    _guard.locked(_forget, device)


def drain() -> None:
    """Let go of what waits in the engines that belong to no pool."""
    for engine in tuple(_own_engines.values()):
        engine.drain()


def engines_in_use() -> list[Engine]:
    return [source.engine for source in tuple(_sources.values())]


def _add_source(device: int, host_visible: bool) -> BorrowedSource:
    new = BorrowedSource(_engine_for(device), host_visible)
    new.may_count = _pool is not None
    return _sources.setdefault((device, host_visible), new)


def _forget(device: int) -> None:
    for key in [key for key in _sources if key[0] == device]:
        _sources.pop(key).close()
    if engine := _own_engines.pop(device, None):
        engine.write_off()


def _choose_again(_: object) -> None:
    _guard.locked(_move_sources)


def _move_sources() -> None:
    for source in _sources.values():
        before, after = source.engine, _engine_for(source.device)
        if before is not after or _pool is None:
            before.watched.drop_all()
        source.engine, source.may_count = after, _pool is not None
        if before is not after and before is _own_engines.get(source.device):
            before.configure(0, before.held.safe)  # No later free would move its memory along.


def _engine_for(device: int) -> Engine:
    pool = _pool.if_open(device) if _pool else None
    if pool is not None and pool.engine.held.limit:
        return pool.engine
    options = _pool.options if _pool else Options()
    engine = _own_engines.setdefault(device, Engine(device, {}))
    engine.configure(options.hold_bytes(gpus[device].total_bytes), options.stream_safe)
    return engine
