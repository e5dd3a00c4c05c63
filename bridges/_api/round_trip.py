"""The doctor's test of one pool: data goes to the GPU, through Numba and CuPy, and back."""

from __future__ import annotations

import sys
import warnings
from typing import Any

import numpy as np

from bridges._api import install as _install
from bridges._api import pausing
from bridges._api.views import to_cupy, to_numba
from bridges._base import packages

_SECONDS_FOR_ROOM = 20


def round_trip(name: str) -> str:
    """With the name "pause", the data also goes to the host and back in a checkpoint."""
    _install.install("auto" if name == "pause" else name)
    cuda: Any = packages.require("numba")

    def double(values: Any) -> None:
        values[cuda.grid(1)] *= 2

    host = np.arange(256 * 256, dtype=np.float32)
    array = cuda.to_device(host)
    cuda.jit(double)[256, 256](array)
    expected, through = host * 2, "Numba"
    if name == "pause":
        pausing.pause()
        pausing.resume(_SECONDS_FOR_ROOM)
    if packages.LIBRARIES["cupy"].installed():
        array = to_numba(to_cupy(array) + 1)
        expected, through = expected + 1, "Numba and CuPy"
    if not np.array_equal(array.copy_to_host(), expected):
        raise SystemExit("the data came back wrong")
    if _install.snapshot().live_bytes < host.nbytes:
        raise SystemExit("the array did not come from the pool")
    return "pauses and resumes" if name == "pause" else f"round trip through {through}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(round_trip(sys.argv[1]))
