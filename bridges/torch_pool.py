"""A pool over PyTorch's own caching allocator."""

from __future__ import annotations

from bridges._base import packages
from bridges._libraries import session
from bridges._libraries.plugin import InstallingManager
from bridges._libraries.torch import backend
from bridges._libraries.torch.library import TorchLibrary
from bridges._pool.library import registry
from bridges._pool.options import SourceKind
from bridges._pool.pool import Pool, state_of
from bridges.driver_pool import DRIVER
from bridges.errors import StateError

__all__ = ["TorchPool"]


class TorchPool(Pool):
    """Takes blocks from the allocator that tensors come from, so each reuses what the other frees.

    While PyTorch fills a private pool, as in a graph capture, blocks come from the driver's pool.
    """

    def __init__(self) -> None:
        session.watch()
        with backend.for_the_import(False):
            packages.require("torch")
        super().__init__()
        state = state_of(self)
        state.name = "torch"
        if not packages.simulated():
            library = registry["torch"]
            try:
                if not isinstance(library, TorchLibrary):
                    raise StateError(library.refusal)
                state.own = state.kind = library.source_kind(automatic=False)
            except StateError as error:
                raise StateError(f"the pool cannot draw on PyTorch: {error}") from None

    def _source_kind(self) -> SourceKind:
        return DRIVER


class _TorchNumbaManager(InstallingManager):
    _pool_class = TorchPool


_numba_memory_manager = _TorchNumbaManager  # This is what NUMBA_CUDA_MEMORY_MANAGER looks for.
