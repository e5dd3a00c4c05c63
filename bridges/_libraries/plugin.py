"""The way in through Numba's own settings, `set_memory_manager` and its environment variable."""

from __future__ import annotations

from typing import Any

from bridges._arrays import numbas
from bridges._libraries import session
from bridges._libraries.numba.manager import NumbaManager
from bridges._pool.state import PoolState


class InstallingManager(NumbaManager):
    """Installs a pool of `_pool_class` when Numba first needs memory, unless one is installed."""

    def __init__(self, *, context: Any) -> None:
        super().__init__(context=context)
        if context is None and any(numba.contexts() for numba in numbas.imported()):
            # This is `set_memory_manager` trying us out. It ignores contexts that exist; we do not.
            self._find_pool()

    def _find_pool(self) -> PoolState:
        return session.ensure(self._pool_class)
