"""A kernel sees what it sees without us. Where that is an error, it may see NumPy's values instead.

On the fake driver no kernel runs, so what it would see is read from the launch's parameters.
"""

import importlib
import random
import struct
import warnings

import cupy
import numpy as np
import pytest
from numba import cuda

import bridges
from tests import layouts
from tests.launches import launches
from tests.support import FAKE

RECORDS = [np.dtype([("a", "i4"), ("b", "f8")], align=is_aligned) for is_aligned in (True, False)]
NUMBERS = "? u1 i4 f2 f4 c8".split()
DTYPES = {
    "numba": [*NUMBERS, "M8[s]", "m8[ms]", *RECORDS],
    "cupy": [*NUMBERS, "M8[s]", *RECORDS, *["bfloat16"] * (not FAKE)],
    "torch": [*NUMBERS, "bfloat16"],
    "torch with a gradient": ["f4", "bfloat16"],
    "jax": [*NUMBERS, "bfloat16"],
}
LAYOUTS = {
    "whole": lambda it: it,
    "0-d": lambda it: it[1, 2, ...],
    "empty": lambda it: it[:0],
    "transposed": lambda it: it.T,
    "strided": lambda it: it[1:, ::2],
    "reversed": lambda it: it[::-1, ::-2],
    "broadcast": lambda it: np.lib.stride_tricks.as_strided(it, (3, 4), (0, it.itemsize)),
}
SCALARS = [3, -2.5, True, np.int8(-7), np.float16(0.5), np.float32(1.5), np.uint64(9)]


@cuda.jit
def read(values, scalar, out, scalars):
    scalars[0] = scalar
    for index in np.ndindex(values.shape):
        out[index] = values[index]


@cuda.jit
def read_pair(pair, out, scalars):
    values, scalars[0] = pair
    for index in np.ndindex(values.shape):
        out[index] = values[index]


WAYS = {
    "bare": lambda array, *rest: read[1, 1](array, *rest),
    "in a tuple": lambda array, scalar, *rest: read_pair[1, 1]((array, scalar), *rest),
    "forall": lambda array, *rest: read.forall(1, tpb=1)(array, *rest),
    "as_cuda_array": lambda array, *rest: read[1, 1](cuda.as_cuda_array(array), *rest),
    "to_numba": lambda array, *rest: read[1, 1](bridges.to_numba(array), *rest),
}


def host_array(name):
    dtype = np.dtype(importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)
    return (np.arange(12) % (2 if dtype.kind == "b" else 12)).astype(dtype)


def on_gpu(library, whole, view):
    """Returns None if the library has no such layout."""
    if library == "jax":
        return importlib.import_module("jax.numpy").asarray(view)
    if library == "cupy":
        base = cupy.ndarray(whole.nbytes, np.uint8)
        bridges.memory.memcpy(base.data, whole.ctypes.data, whole.nbytes)
        offset = view.ctypes.data - whole.ctypes.data
        return cupy.ndarray(view.shape, view.dtype, base.data + offset, view.strides)
    if library == "numba":
        return layouts.on_gpu(library, whole, view)
    if min(view.strides, default=0) < 0:
        return None
    if whole.dtype.name == "bfloat16":
        bits = layouts.on_gpu("torch", whole.view("i2"), view.view("i2"))
        tensor = bits.view(importlib.import_module("torch").bfloat16)
    else:
        tensor = layouts.on_gpu("torch", whole, view)
    return tensor.requires_grad_(library != "torch")


def as_read(values):
    return values.astype("f4") if values.dtype.name == "bfloat16" else values


def passed(parameters, like):
    """The values of the array that a launch's parameters begin with."""
    numbers = [struct.unpack("q", each)[0] for each in parameters[: 5 + 2 * like.ndim]]
    ptr, shape, strides = numbers[4], numbers[5 : 5 + like.ndim], numbers[5 + like.ndim :]
    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(ptr, 1, None, 0), 0)
    return layouts.at_its_address(cupy.ndarray(shape, like.dtype, memory, strides))


def outcome(way, array, scalar, expected):
    out, scalars = cuda.device_array(expected.shape, expected.dtype), cuda.device_array(1)
    try:
        with warnings.catch_warnings(action="ignore"):
            WAYS[way](array, scalar, out, scalars)
    except Exception as error:
        return type(error)
    return out.copy_to_host().tolist(), scalars[0]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "library",
    [
        pytest.param(name, marks=[pytest.mark.gpu] * (name not in ("numba", "cupy")))
        for name in DTYPES
    ],
)
def test_the_outcome_is_the_same_as_without_us_or_is_numpys(library, way):
    bridges.install()  # Otherwise JAX would start by taking most of the card.
    rng, right = random.Random(f"{library} {way}"), 0
    dtypes, names = (rng.sample([*each], len(each)) * 4 for each in (DTYPES[library], LAYOUTS))
    count = max(len(DTYPES[library]), len(LAYOUTS))
    for dtype, layout in zip(dtypes[:count], names[:count], strict=True):
        whole, scalar = host_array(dtype), rng.choice(SCALARS)
        view = LAYOUTS[layout](whole.reshape(3, 4))
        array, expected = on_gpu(library, whole, view), as_read(view)
        if array is None:
            continue
        outcomes = []
        with launches() as seen:
            for install in (bridges.uninstall, bridges.install, bridges.install):
                install()  # The last launch is the first that may take the shorter way.
                outcomes.append(outcome(way, array, scalar, expected))
                if FAKE and not isinstance(outcomes[-1], type):
                    outcomes[-1] = passed(seen[-1][-1], view).tolist(), float(scalar)
        theirs, first, second = outcomes
        numpys = expected.tolist(), float(scalar)
        assert first == second and first in (theirs, numpys), (dtype, layout, scalar, outcomes)
        assert first == numpys or (theirs != numpys and (way != "to_numba" or type(first) is type))
        right += first == numpys
    assert right or (library == "torch with a gradient" and way != "to_numba")
