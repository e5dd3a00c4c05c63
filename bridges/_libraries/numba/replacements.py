"""The functions of Numba's that we replace while a pool is installed."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from bridges._arrays.contexts import Contexts
from bridges._arrays.launch import ShortWay
from bridges._arrays.launch_mlir import MlirWay
from bridges._arrays.launch_numba import NumbaWay
from bridges._arrays.numba_arrays import arrays_of
from bridges._arrays.numbas import MLIR, NUMBA, NumbaPackage
from bridges._base.packages import LIBRARIES
from bridges._libraries import patches
from bridges._libraries.numba.checked import CheckedLaunches
from bridges._libraries.numba.constructors import Constructors
from bridges._libraries.numba.launches import COPIES, Launches
from bridges._libraries.numba.methods import Methods
from bridges._libraries.numba.mlir_launches import MlirLaunches
from bridges._pool.library import Library
from bridges._pool.options import Options

# The versions whose private code we have read, and whose results our tests compare with ours.
VERSIONS = {NUMBA: ("0.30.",), MLIR: ("0.6.",)}
_KEEPING = "following the streams of kernels, and keeping their foreign arguments"


class Replacements:
    def __init__(self, library: Library, numba: NumbaPackage) -> None:
        self._numba = numba
        self._patches: list[tuple[patches.Patch, object]] = []
        self._contexts: Contexts | None = None
        self._launches: Launches | None = None
        self._short_way: ShortWay | None = None
        self.checked: CheckedLaunches | None = None
        with patches.feature(library, _KEEPING):
            self._prepare_launches()
        with patches.feature(library, "faster launches"):
            self._prepare_short_way()
        with patches.feature(library, "checking its launches"):
            self.checked = CheckedLaunches(numba, self._short_way)
        with patches.feature(library, "faster slices, copies and fills"):
            self._prepare_methods()
        with patches.feature(library, "faster new arrays"):
            self._prepare_constructors()

    def apply(self, options: Options) -> None:
        launches, checked = self._launches, self.checked if options.wrap else None
        if launches is not None:
            launches.arguments.is_safe = options.stream_safe
            launches.short_way = self._short_way if options.fast_launch else None
            launches.checked = checked.launch if checked else None
        if self.checked is not None:
            self.checked.switch(checked is not None)
        for patch, replacement in self._patches:
            patch.apply(replacement)

    def undo(self) -> None:
        for patch, _ in self._patches:
            patch.undo()
        if self.checked is not None:
            self.checked.switch(False)

    def forget_contexts(self) -> None:
        if self.checked is not None:
            self.checked.forget()
        if self._contexts is not None:
            self._contexts.forget()

    def _prepare_launches(self) -> None:
        if self._numba.name == NUMBA:
            launches, module = Launches(arrays_of(self._numba)), self._numba.module("dispatcher")
            self._replace([module._LaunchConfiguration], "__call__", launches.for_launch)
            self._replace([module.ForAll], "__call__", launches.for_all)
        else:
            launches = MlirLaunches(arrays_of(self._numba))
            module = importlib.import_module("numba_cuda_mlir.descriptor")
            if not hasattr(module._ArgMarshaller(None), "_launch_stream"):
                raise AttributeError("its launches have no _launch_stream")
            self._replace([module._ArgMarshaller], "__call__", launches.for_launch)
        self._launches = launches
        for name in COPIES:
            self._replace([self._numba.driver], name, launches.for_copy)

    def _prepare_short_way(self) -> None:
        launches, arrays = self._launches, arrays_of(self._numba)
        self._check_version()
        if launches is None:
            raise LookupError("its launches cannot be seen")
        way = MlirWay if isinstance(launches, MlirLaunches) else NumbaWay
        self._short_way = way(arrays, self._get_contexts(), launches.arguments)
        if isinstance(launches, MlirLaunches):
            module = importlib.import_module("numba_cuda_mlir.descriptor")
            self._replace([module.MLIRDispatcher], "__getitem__", launches.for_brackets)
            self._replace([module], "_sync_cuda_array_interface_stream", launches.for_wait)

    def _prepare_methods(self) -> None:
        arrays, contexts = arrays_of(self._numba), self._get_contexts()
        self._check_version()
        runtime = self._numba.module("cudadrv.devices")._Runtime
        self._replace([runtime], "_get_or_create_context_uncached", contexts.look_up)
        self._replace([runtime], "ensure_context", contexts.ensure)
        if self._launches is None or not arrays.fast:
            raise TypeError("its launches or its arrays have other private parts")
        if self._numba.name == NUMBA:
            methods = Methods(arrays, contexts, self._launches.arguments)
            base = self._numba.module("cudadrv.devicearray").DeviceNDArrayBase
            self._replace([base], "__init__", methods.constructor)
            self._replace([base], "copy_to_device", methods.copy_to_device)
            self._replace([arrays.array_class], "__getitem__", methods.get_item)
            self._replace([arrays.array_class], "_do_setitem", methods.set_item)

    def _check_version(self) -> None:
        package = LIBRARIES[self._numba.name]
        version = importlib.import_module(package.package).__version__
        if not version.startswith(VERSIONS[self._numba.name]):
            raise LookupError(f"they have not been compared with {package.pip_name} {version}'s")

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
