"""Importing cuDF or cuML puts CuPy and Numba on RMM's allocators. We take them back afterwards."""

from __future__ import annotations

from types import ModuleType

from bridges._pool.library import registry
from bridges._pool.state import PoolState

REPLACE_ALLOCATORS_ON_IMPORT = ("cudf", "cuml")
# Each has an `install` that sets up managed memory, but only over RMM's default resource.
ACCELERATORS = ("cudf.pandas", "cuml.accel.core", "cuml.accel.magics", "cuml.accel")


def may_replace_rmm(pool: PoolState) -> bool:
    """Whether `pool` can stand in for RMM's allocators for CuPy and Numba."""
    return "rmm" not in registry or not registry["rmm"].would_lose(pool)


def make_way_for(accelerator: ModuleType) -> None:
    if watch := getattr(registry.get("rmm"), "watch_accelerator", None):
        watch(accelerator)
