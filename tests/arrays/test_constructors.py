"""Numba's own functions that make arrays give the same results under `install()`."""

import inspect

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import bridges
from tests import layouts

NAMES = "device_array", "device_array_like", "to_device", "from_cuda_array_interface"
RECORDS = [np.dtype([("a", "i4"), ("b", "i4")], align=align) for align in (True, False)]


def outcome(function, *arguments, **named):
    try:
        array = function(*arguments, **named)
    except Exception as error:
        return type(error), str(error)
    names = "shape", "strides", "dtype", "size", "nbytes", "alloc_size", "flags", "stream"
    described = [getattr(array, name) for name in names]
    base = type(array).__mro__[-2]
    # In numba-cuda 0.30.2, Numba's own interface fails where the stream is None.
    if min(array.strides, default=1) > 0 and array.stream is not None:
        assert array.__cuda_array_interface__ == base.__cuda_array_interface__.fget(array)
    return type(array), array.gpu_data.size, array.dtype.isalignedstruct, *described


def assert_same(function, *arguments, **named):
    assert outcome(function, *arguments, **named) == outcome(
        function.__wrapped__, *arguments, **named
    )


def test_they_are_replaced_only_while_a_pool_is_installed(cuda):
    theirs = [getattr(cuda, name) for name in NAMES]
    bridges.install()
    ours = [getattr(cuda, name) for name in NAMES]
    assert [function.__wrapped__ for function in ours] == theirs
    assert [*map(inspect.signature, ours)] == [*map(inspect.signature, theirs)]
    pool = bridges.current_pool()
    bridges.uninstall()
    assert [getattr(cuda, name) for name in NAMES] == theirs
    assert ours[0](8).shape == (8,) and pool.snapshot().peak_bytes == 0


@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(
    shape=st.lists(st.integers(0, 3), max_size=3).map(tuple)
    # numba-cuda-mlir remembers that True for later arrays, so no other test has a shape of (1, 11).
    | st.sampled_from([5, 0, [2, 3], np.int64(4), (np.int32(2), 2), 2.0, (2.0,), (True, 11), None]),
    dtype=st.sampled_from(["f4", np.uint8, float, "M8[s]", ">i4", object, "nothing", *RECORDS]),
    strides=st.sampled_from([None, None, None, (), 16, (16,), (8, 64), (0,)]),
    order=st.sampled_from(["C", "F", "c", "A"]),
)
def test_device_array(cuda, shape, dtype, strides, order):
    bridges.install("cupy")
    assert_same(cuda.device_array, shape, dtype, strides, order=order, stream=None)


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(arrays=layouts.host_arrays())
def test_to_device_and_device_array_like(cuda, arrays):
    bridges.install("cupy")
    host, stream = arrays[1], cuda.default_stream()
    for function in (cuda.to_device, cuda.device_array_like):
        assert_same(function, host, stream=stream)
    if host.flags.forc and min(host.strides, default=0) >= 0:
        np.testing.assert_array_equal(cuda.to_device(host).copy_to_host(), host, strict=True)


@pytest.mark.fake
def test_a_new_array_is_on_the_threads_device(cuda, fake):
    pool = bridges.install("cupy")
    for device in (0, 1, 0):
        fake.select(device)
        array = cuda.device_array(8)
        assert pool.allocations[array.gpu_data.device_pointer_value].device == device
