"""The libraries that we know, and the names that people give them."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import NamedTuple

from bridges.errors import MissingPackageError

SIMULATOR = "Numba's simulator is on (NUMBA_ENABLE_CUDASIM), so there is no GPU memory to share"


class Package(NamedTuple):
    module: str  # The library joins once this is imported.
    package: str  # This can be looked for without importing anything.
    pip_name: str
    alias: str = ""

    def installed(self) -> bool:
        return bool(sys.modules.get(self.package) or importlib.util.find_spec(self.package))


LIBRARIES = {
    "numba": Package("numba.cuda", "numba_cuda", "numba-cuda", "numba-cuda"),
    "numba-cuda-mlir": Package(
        "numba_cuda_mlir.cuda", "numba_cuda_mlir", "numba-cuda-mlir", "mlir"
    ),
    "cupy": Package("cupy", "cupy", "cupy-cuda13x (cupy-cuda12x for CUDA 12)"),
    "rmm": Package("rmm", "rmm", "rmm-cu13 (rmm-cu12 for CUDA 12)", "cudf"),
    # cuda.core renames itself as it loads, which hides it from hooks. It imports `texture` last.
    "cuda.core": Package("cuda.core.texture", "cuda.core", "cuda-core"),
    "torch": Package("torch", "torch", "torch", "pytorch"),
    "jax": Package("jax", "jax", '"jax[cuda13]"'),
    "warp": Package("warp", "warp", "warp-lang", "warp-lang"),
}


class Outsider(NamedTuple):
    """A library that allocates by itself unless its user says otherwise."""

    module: str
    way_to_share: str


OUTSIDERS = {
    "cudf-polars": Outsider(
        "cudf_polars",
        'collect with GPUEngine(executor="in-memory", '
        "memory_resource=rmm.mr.get_current_device_resource())",
    ),
    "XGBoost": Outsider(
        "xgboost", 'use install("driver") and xgboost.set_config(use_cuda_async_pool=True)'
    ),
}


def outsiders() -> list[str]:
    return [name for name, each in OUTSIDERS.items() if each.module in sys.modules]


def plain(name: str) -> str:
    """ "CuPy" and "cupy", or "cuda-core" and "cuda.core", come out the same."""
    return re.sub(r"[\s._-]", "", name).lower()


def parse_libraries(names: str | Iterable[str]) -> frozenset[str]:
    known = {plain(a): name for name, lib in LIBRARIES.items() for a in (name, lib.alias) if a}
    if isinstance(names, str):
        names = re.findall(r"[^\s,]+", names)
    if not isinstance(names, Iterable):
        raise TypeError(f"libraries must be a list of names, not {names!r}")
    chosen = set()
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"libraries are given by name, not as {name!r}")
        if plain(name) not in known:
            raise ValueError(f"unknown library {name!r}: choose from {', '.join(LIBRARIES)}")
        chosen.add(known[plain(name)])
    return frozenset(chosen)


def require(name: str) -> ModuleType:
    library = LIBRARIES[name]
    try:
        return importlib.import_module(library.module)
    except ImportError as error:
        raise MissingPackageError(
            f"this needs {name}, which did not import ({error}). "
            f"To get it: pip install {library.pip_name}"
        ) from error


def simulated() -> bool:
    """Whether Numba runs kernels on its simulator, which has no GPU memory."""
    config = getattr(sys.modules.get("numba.cuda"), "config", None)
    if config is not None:
        return bool(config.ENABLE_CUDASIM)
    try:
        return bool(int(os.environ.get("NUMBA_ENABLE_CUDASIM", "0")))
    except ValueError:  # Numba takes whatever is not an integer, even "true", to mean off.
        return False
