"""CuPy's own `MemoryPool`s: calling them past our patches, and which of them a reset has ruined."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import cupy

from bridges._base.leak import leak
from bridges._cuda import api

MemoryPool = cupy.cuda.MemoryPool

PATCHED_CALLS = (
    "free_all_blocks",
    "used_bytes",
    "free_bytes",
    "total_bytes",
    "set_limit",
    "get_limit",
)
unpatched = SimpleNamespace(**{name: getattr(MemoryPool, name) for name in PATCHED_CALLS})

_lost: list[tuple[Any, int]] = []


def pool_behind(allocator: Any) -> Any:
    """The MemoryPool whose `malloc` this is, if any."""
    owner = getattr(allocator, "__self__", None)
    return owner if isinstance(owner, MemoryPool) else None


def is_lost(memory_pool: Any) -> bool:
    """Whether a reset of the current device has destroyed memory that the pool had out."""
    return bool(_lost) and (memory_pool, api.current_device()) in _lost


def free_idle(memory_pool: Any) -> None:
    if not is_lost(memory_pool):
        unpatched.free_all_blocks(memory_pool)


def lose(memory_pool: Any) -> None:
    """The current device is about to be reset. What is out would come back as stale addresses."""
    free_idle(memory_pool)
    if unpatched.total_bytes(memory_pool):
        leak(memory_pool)
        _lost.append((memory_pool, api.current_device()))
