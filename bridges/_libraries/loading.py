"""Making the object that stands for a library which has just been imported."""

from __future__ import annotations

from bridges._base import packages
from bridges._libraries import patches
from bridges._pool.library import Library
from bridges._pool.state import PoolState
from bridges.errors import StateError


class _Unfit(Library):
    """Stands for a library that we cannot attach at all. Its import must still succeed."""

    optional = True

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name)
        self._reason = reason

    def attach(self, pool: PoolState) -> None:
        raise StateError(self._reason)


def load_library(name: str) -> Library:
    if name.startswith("numba") and packages.simulated():
        return _Unfit(name, packages.SIMULATOR)
    try:
        return _library_class(name)(name)
    except patches.MISFITS as error:
        return _Unfit(name, f"this version of {name} does not fit this version of bridges: {error}")


def _library_class(name: str) -> type[Library]:
    """Our module for a library imports that library, so it is itself imported only now."""
    if name == "cupy":
        from bridges._libraries.cupy.library import CupyLibrary

        return CupyLibrary
    if name == "rmm":
        from bridges._libraries.rmm.library import RmmLibrary

        return RmmLibrary
    if name == "cuda.core":
        from bridges._libraries.cuda_core import CoreLibrary

        return CoreLibrary
    if name == "torch":
        from bridges._libraries.torch.library import TorchLibrary

        return TorchLibrary
    if name == "jax":
        from bridges._libraries.jax.library import JaxLibrary

        return JaxLibrary
    if name == "warp":
        from bridges._libraries.warp import WarpLibrary

        return WarpLibrary
    from bridges._libraries.numba.library import NumbaLibrary

    return NumbaLibrary
