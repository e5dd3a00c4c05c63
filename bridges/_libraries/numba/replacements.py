"""The functions of Numba's that we replace while a pool is installed."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from bridges._arrays import launch
from bridges._arrays.contexts import Contexts
from bridges._arrays.numba_arrays import arrays_of
from bridges._arrays.numbas import NUMBA, NumbaPackage
from bridges._base.packages import LIBRARIES
from bridges._libraries import patches
from bridges._libraries.numba.constructors import Constructors
from bridges._libraries.numba.launches import COPIES, Launches
from bridges._pool.library import Library
from bridges._pool.options import Options

_KEEPING, _FASTER_LAUNCHES = (
    "following the streams of kernels, and keeping their foreign arguments",
    "faster launches",
)
_FASTER_ARRAYS = "faster new arrays"


class Replacements:
    def __init__(self, library: Library, numba: NumbaPackage) -> None:
        self._numba = numba
        self._patches: list[tuple[patches.Patch, object]] = []
        self._contexts: Contexts | None = None
        self._launches: Launches | None = None
        self._short_way: launch.ShortWay | None = None
        with patches.feature(library, _KEEPING):
            self._prepare_launches()
        if numba.name == NUMBA:
            with patches.feature(library, _FASTER_LAUNCHES):
                self._prepare_short_way()
        with patches.feature(library, _FASTER_ARRAYS):
            self._prepare_constructors()

    def apply(self, options: Options) -> None:
        if self._launches is not None:
            self._launches.arguments.is_safe = options.stream_safe
            self._launches.short_way = self._short_way if options.fast_launch else None
        for patch, replacement in self._patches:
            patch.apply(replacement)

    def undo(self) -> None:
        for patch, _ in self._patches:
            patch.undo()

    def forget_contexts(self) -> None:
        if self._contexts is not None:
            self._contexts.forget()

    def _prepare_launches(self) -> None:
        launches = Launches(arrays_of(self._numba))
        if self._numba.name == NUMBA:
            configured = self._numba.module("dispatcher")._LaunchConfiguration
            self._replace([configured], "__call__", launches.for_numba)
            self._replace([self._numba.module("dispatcher").ForAll], "__call__", launches.for_all)
        else:
            configured = importlib.import_module("numba_cuda_mlir.descriptor")._ArgMarshaller
            if not hasattr(configured(None), "_launch_stream"):
                raise AttributeError("its launches have no _launch_stream")
            self._replace([configured], "__call__", launches.for_mlir)
        self._launches = launches
        for name in COPIES:
            self._replace([self._numba.driver], name, launches.for_copy)

    def _prepare_short_way(self) -> None:
        version = importlib.import_module("numba_cuda").__version__
        if not version.startswith(launch.VERSIONS):
            raise LookupError(f"they have not been compared with those of numba-cuda {version}")
        if self._launches is None:
            raise LookupError("its launches cannot be seen")
        self._short_way = launch.ShortWay(
            arrays_of(self._numba), self._get_contexts(), self._launches.arguments
        )

    def _prepare_constructors(self) -> None:
        arrays = arrays_of(self._numba)
        constructors = Constructors(arrays, self._get_contexts())
        public = importlib.import_module(LIBRARIES[self._numba.name].module)
        modules = [self._numba.module("api"), public]
        self._replace(modules, "from_cuda_array_interface", constructors.from_cuda_array_interface)
        if not arrays.fast:
            raise TypeError("its arrays have other private parts")
        for name in ("device_array", "device_array_like", "to_device"):
            self._replace(modules, name, getattr(constructors, name))
        interface = "__cuda_array_interface__"
        self._replace([arrays.array_class], interface, constructors.array_interface)

    def _get_contexts(self) -> Contexts:
        self._contexts = self._contexts or Contexts(self._numba)
        return self._contexts

    def _replace(self, owners: list[Any], name: str, make: Callable[[Any], object]) -> None:
        """All `owners` have the same function under `name`, and get the same replacement."""
        found = [patches.Patch(owner, name) for owner in owners]
        replacement = make(found[0].original)
        self._patches += [(patch, replacement) for patch in found]
