"""The parts of Numba and CuPy that the hot paths use. Each is loaded when it is first needed."""

from __future__ import annotations

from typing import Any

import wrapt

from bridges._arrays import numbas
from bridges._arrays.numba_arrays import Arrays, arrays_of
from bridges._base import packages
from bridges._libraries import session
from bridges.errors import StateError


class Loaded:
    def __init__(self) -> None:
        self.arrays: Arrays | None = None
        self.cupy_array: Any = None
        self.cupy_stream: Any = None  # The function that gives CuPy's current stream.
        self.cupy_shared: Any = None  # The class of the memory that CuPy has from us.
        self.cupy_unowned: Any = None
        self.cupy_pointer: Any = None

    def numba(self) -> Arrays:
        return self._load_numba() if self.arrays is None else self.arrays

    def load_cupy(self) -> None:
        cupy = packages.require("cupy")
        from bridges._arrays.cupy_memory import SharedMemory

        session.watch()
        self.cupy_stream, self.cupy_shared = cupy.cuda.get_current_stream, SharedMemory
        self.cupy_unowned, self.cupy_pointer = cupy.cuda.UnownedMemory, cupy.cuda.MemoryPointer
        self.cupy_array = cupy.ndarray  # This comes last, because it says that all are loaded.

    def _load_numba(self, _: object = None) -> Arrays:
        if packages.simulated():
            raise StateError(packages.SIMULATOR)
        numba = numbas.preferred()
        session.watch()
        self.arrays = arrays = arrays_of(numba)
        if numba.name != numbas.NUMBA:  # Once numba-cuda is here, only its arrays suit both.
            wrapt.register_post_import_hook(self._load_numba, "numba.cuda")
        return arrays


loaded = Loaded()
