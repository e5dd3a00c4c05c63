"""Making the client of a library that has just been imported."""

from __future__ import annotations

from bridges import _libraries as libraries
from bridges._clients import patches
from bridges._pool.client import Client
from bridges._pool.state import PoolState
from bridges.errors import StateError


class _Unfit(Client):
    """Stands for a library that we cannot attach at all. Its import must still succeed."""

    optional = True

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name)
        self._reason = reason

    def attach(self, pool: PoolState) -> None:
        raise StateError(self._reason)


def load_client(name: str) -> Client:
    if name.startswith("numba") and libraries.simulated():
        return _Unfit(name, libraries.SIMULATOR)
    try:
        return _client_class(name)(name)
    except patches.MISFITS as error:
        return _Unfit(name, f"this version of {name} does not fit this version of bridges: {error}")


def _client_class(name: str) -> type[Client]:
    """A client's module imports its library, so it is itself imported only now."""
    if name == "cupy":
        from bridges._clients.cupy.client import CupyClient

        return CupyClient
    if name == "rmm":
        from bridges._clients.rmm import RmmClient

        return RmmClient
    if name == "cuda.core":
        from bridges._clients.cuda_core import CoreClient

        return CoreClient
    if name == "torch":
        from bridges._clients.torch.client import TorchClient

        return TorchClient
    if name == "jax":
        from bridges._clients.jax import JaxClient

        return JaxClient
    from bridges._clients.numba.client import NumbaClient

    return NumbaClient
