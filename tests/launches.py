"""Watching what numba-cuda's launches, and our shorter ones, pass to the driver."""

import contextlib
import ctypes
import struct

import numpy as np
import pytest
from numba.cuda import dispatcher

from bridges._cuda import api


def as_bytes(value):
    """What cuda.core passes to the driver for one value from Numba."""
    if isinstance(value, (bool, np.bool_)):
        return bytes([bool(value)])
    return struct.pack("q", value) if isinstance(value, int) else bytes(value)


@contextlib.contextmanager
def launches():
    """Note each launch: whose it was, its kernel, its sizes, its stream and its values."""
    api.start()
    seen, counts, theirs, driver = [], {}, dispatcher.launch, api.quick.cuLaunchKernel

    def by_numba(stream, config, kernel, *values):
        theirs(stream, config, kernel, *values)
        sizes, values = (*config.grid, *config.block, config.shmem_size), [*map(as_bytes, values)]
        function = int(api.call("cuKernelGetFunction", int(kernel.handle)))
        counts[function] = [*map(len, values)]
        seen.append(("numba", function, sizes, int(stream.handle), values))

    def by_us(function, *arguments):
        *sizes, stream, table, _ = arguments
        if type(table) is tuple:  # This is the kernel that scans guards.
            return driver(function, *arguments)
        lengths = counts.get(int(function), [])
        pointers = (ctypes.c_void_p * len(lengths)).from_address(table)
        values = [ctypes.string_at(*each) for each in zip(pointers, lengths, strict=True)]
        result = driver(function, *arguments)
        if not result[0]:
            seen.append(("ours", int(function), tuple(sizes), int(stream), values))
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatcher, "launch", by_numba)
        patch.setattr(api.quick, "cuLaunchKernel", by_us)
        yield seen
