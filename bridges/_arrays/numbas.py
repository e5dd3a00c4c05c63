"""The two Numbas are separate copies of the same classes. Each is a `NumbaPackage` here."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

from bridges._arrays.pointers import pointer_class
from bridges._base import packages
from bridges._cuda.streams import handle_of

NUMBA, MLIR = "numba", "numba-cuda-mlir"
_ROOTS = {NUMBA: "numba.cuda", MLIR: "numba_cuda_mlir.numba_cuda"}


class NumbaPackage:
    def __init__(self, name: str) -> None:
        self.name = name
        self.driver = self.module("cudadrv.driver")
        self.pointer_class = pointer_class(self.driver, self.module("cudadrv.devices").gpus)
        self.earlier_counters: list[Any] = []  # See heap.py.

    def module(self, path: str) -> ModuleType:
        return importlib.import_module(f"{_ROOTS[self.name]}.{path}")

    def contexts(self) -> list[Any]:
        """Those that exist. Asking creates none."""
        devices = tuple(self.driver.driver.devices.values())
        return [device.primary_context for device in devices if device.primary_context is not None]

    def stream(self, stream: Any) -> Any:
        """Any library's stream, as this Numba's arrays carry it."""
        if isinstance(stream, self.driver.Stream):
            return stream
        handle = handle_of(stream)
        if not handle:
            return 0
        wrapper = self.driver.Stream(self.driver.binding.CUstream(handle), external=True)
        wrapper._kept_alive = stream
        return wrapper


_packages: dict[str, NumbaPackage] = {}


def named(name: str) -> NumbaPackage:
    return _packages.get(name) or _packages.setdefault(name, NumbaPackage(name))


def of(context: Any) -> NumbaPackage:
    return named(MLIR if context.__class__.__module__.startswith(_ROOTS[MLIR]) else NUMBA)


def imported() -> list[NumbaPackage]:
    return [named(name) for name, root in _ROOTS.items() if root in sys.modules]


def preferred() -> NumbaPackage:
    """Whose arrays our helpers make: numba-cuda's, unless only its successor is imported."""
    if not imported():
        packages.require(NUMBA)
    return imported()[0]


def introduce() -> None:
    """Let the successor's kernels take numba-cuda's arrays. It would read their type as its own."""
    typing = named(MLIR).module("typing.typeof")

    @typing.typeof_impl.register(named(NUMBA).module("cudadrv.devicearray").DeviceNDArray)  # type: ignore[untyped-decorator]
    def typeof(array: Any, context: Any) -> Any:
        interface = array.__cuda_array_interface__
        return typing._typeof_cuda_array_interface(interface, context, array.dtype)
