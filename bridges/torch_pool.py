"""A pool over PyTorch's own caching allocator."""

from __future__ import annotations

from bridges import _libraries as libraries
from bridges._clients import session
from bridges._clients.plugin import InstallingManager
from bridges._clients.torch import backend
from bridges._clients.torch.client import TorchClient
from bridges._pool.client import clients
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
            libraries.require("torch")
        super().__init__()
        state = state_of(self)
        state.name = "torch"
        if not libraries.simulated():
            client = clients["torch"]
            try:
                if not isinstance(client, TorchClient):
                    raise StateError(client.refusal)
                state.kind = client.source_kind(automatic=False)
            except StateError as error:
                raise StateError(f"the pool cannot draw on PyTorch: {error}") from None

    def _source_kind(self) -> SourceKind:
        return DRIVER


class _TorchNumbaManager(InstallingManager):
    _pool_class = TorchPool


_numba_memory_manager = _TorchNumbaManager  # This is what NUMBA_CUDA_MEMORY_MANAGER looks for.
