"""Importing cuDF or cuML puts CuPy and Numba on RMM's allocators. We take them back afterwards."""

from __future__ import annotations

from bridges._pool.library import registry
from bridges._pool.state import PoolState

REPLACE_ALLOCATORS_ON_IMPORT = ("cudf", "cuml")


def may_replace_rmm(pool: PoolState) -> bool:
    """Whether `pool` can stand in for RMM's allocators for CuPy and Numba."""
    return "rmm" not in registry or not registry["rmm"].would_lose(pool)
