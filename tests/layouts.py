"""Random arrays of any library, each with the NumPy array that it should equal."""

import importlib

import numpy as np
from hypothesis import strategies as st

import bridges
from tests.support import FAKE, address, numba_cuda

DTYPES = "? i1 u1 i2 i4 i8 f2 f4 f8 c8 c16".split()
# The stand-in for PyTorch has no views.
LIBRARIES = ("numba", "cupy") if FAKE else ("numba", "cupy", "torch")


@st.composite
def keys(draw, shape, backwards=True):
    """What can stand between square brackets."""
    steps = st.sampled_from([None, 1, 2, 3, *([-1, -2] if backwards else [])])
    bounds = st.none() | st.integers(-5, 5)
    key = []
    for length in shape[: draw(st.integers(0, len(shape)))]:
        slices = st.builds(slice, bounds, bounds, steps) | st.builds(
            slice, st.none(), st.none(), steps
        )
        key.append(draw(slices | st.integers(-length, length - 1) if length else slices))
    return tuple(key)


@st.composite
def host_arrays(draw, backwards=True):
    """A view of a small array whose elements nearly all differ."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 5]), max_size=3).map(tuple))
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    numbers = np.arange(1, np.prod(shape, dtype=int) + 1)
    whole = (numbers % 3 if dtype.kind == "b" else numbers * (1 + 2j * (dtype.kind == "c"))).copy()
    whole = (whole if dtype.kind == "c" else whole.real).astype(dtype)
    view = whole.reshape(shape).transpose(draw(st.permutations(range(len(shape)))))
    view = view[(*draw(keys(view.shape, backwards)), ...)]
    if draw(st.integers(0, 3)) == 3:
        view = np.lib.stride_tricks.as_strided(view, (3, *view.shape), (0, *view.strides))
    return whole, view


def on_gpu(library, whole, view):
    """`view`, with the same strides, as an array of `library`."""
    offset = view.ctypes.data - whole.ctypes.data if view.size else 0
    if library == "torch":
        torch = importlib.import_module("torch")
        steps = [step // view.itemsize for step in view.strides]
        return torch.from_numpy(whole).cuda().as_strided(view.shape, steps, offset // view.itemsize)
    if library == "numba":
        base = numba_cuda().to_device(whole)
        pointer = base.gpu_data.view(offset)
        return type(base)(view.shape, view.strides, view.dtype, gpu_data=pointer)
    cupy = importlib.import_module("cupy")
    base = cupy.ndarray(whole.shape, whole.dtype)
    bridges.memory.memcpy(address(base), whole.ctypes.data, whole.nbytes)
    return cupy.ndarray(view.shape, view.dtype, base.data + offset, view.strides)


def at_its_address(array):
    """The values that a Numba or CuPy array's address, shape and strides stand for."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    reaches = [(length - 1) * step for length, step in zip(array.shape, array.strides, strict=True)]
    start = sum(reach for reach in reaches if reach < 0)
    span = np.empty(sum(map(abs, reaches)) + array.dtype.itemsize, np.uint8)
    bridges.memory.memcpy(span.ctypes.data, address(array) + start, span.size)
    return np.ndarray(array.shape, array.dtype, span, -start, array.strides)
