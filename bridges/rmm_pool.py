"""A pool over an RMM memory resource."""

from __future__ import annotations

from typing import Any

from bridges._base import packages
from bridges._libraries import session
from bridges._libraries.plugin import InstallingManager
from bridges._pool.options import SourceKind
from bridges._pool.pool import Pool

__all__ = ["RmmNumbaManager", "RmmPool"]


class RmmPool(Pool):
    """Takes blocks from `resource`.

    By default that is RMM's current resource if the user has set one, and otherwise a pool that
    starts small. A given pool resource serves the device that is current now.
    """

    def __init__(self, resource: Any = None) -> None:
        mr = packages.require("rmm").mr
        from bridges._libraries.rmm import resources, source

        if resource is not None and not isinstance(resource, mr.DeviceMemoryResource):
            raise TypeError(f"resource must be an RMM memory resource, not {resource!r}")
        session.watch()
        self._kind = source.kind(None if resources.is_ours(resource) else resource)
        super().__init__()

    def _source_kind(self) -> SourceKind:
        return self._kind


class RmmNumbaManager(InstallingManager):
    """For `cuda.set_memory_manager`. It installs an RmmPool when Numba first needs memory."""

    _pool_class = RmmPool


_numba_memory_manager = RmmNumbaManager  # This is what NUMBA_CUDA_MEMORY_MANAGER looks for.
