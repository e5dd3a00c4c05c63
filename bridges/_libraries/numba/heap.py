"""Numba's in-kernel runtime (NRT): its switches and its counters."""

from __future__ import annotations

import ctypes
import importlib
import sys
from typing import Any

from bridges._arrays.numbas import MLIR, NUMBA, NumbaPackage
from bridges._cuda import memory
from bridges._cuda.context import gpus
from bridges._pool.streams import streams_of
from bridges._reports.snapshot import HeapStats

_RUNTIMES = {
    NUMBA: "numba.cuda.memory_management.nrt",
    MLIR: "numba_cuda_mlir.memory_management.rtsys",
}
_SWITCHES = ("CUDA_ENABLE_NRT", "CUDA_NRT_STATS", "NUMBA_CUDA_ENABLE_NRT", "NUMBA_CUDA_NRT_STATS")


def enable(numba: NumbaPackage) -> None:
    # This comes first, because the import resets the switches.
    runtime = importlib.import_module(_RUNTIMES[numba.name]).rtsys
    for name in _SWITCHES:
        setattr(numba.driver.config, name, True)
    runtime.memsys_enable_stats()


def _present_counters(numba: NumbaPackage) -> Any:
    return getattr(getattr(sys.modules.get(_RUNTIMES[numba.name]), "rtsys", None), "_memsys", None)


def counters(numba: NumbaPackage) -> list[Any]:
    """The small device arrays in which kernels count their allocations."""
    present = _present_counters(numba)
    return numba.earlier_counters + ([] if present is None else [present])


def keep_counters(numba: NumbaPackage) -> None:
    """A context reset drops the array. Kept, it adds to the totals, so no leak is forgotten."""
    numba.earlier_counters[:] = {id(array): array for array in counters(numba)}.values()


def read(numba: NumbaPackage, device: int) -> HeapStats | None:
    """None unless counting is on. Waits for the device, whose context must be current."""
    arrays = counters(numba)
    if not arrays or streams_of[device].captures.are_keeping():
        return None
    gpu, rows = gpus[device], []
    gpu.wait_for_all()
    for ptr in {array.device_ctypes_pointer.value for array in arrays}:
        if (where := memory.locate(ptr)) and where.device == device:
            row = (ctypes.c_uint64 * 5)()  # This has a padded flag and the four counters.
            memory.copy(ctypes.addressof(row), ptr, ctypes.sizeof(row), gpu.stream.handle)
            gpu.synchronize(gpu.stream.handle)
            if row[0] & 0xFF:
                rows.append(HeapStats(*row[1:]))
    return HeapStats.total(rows)
