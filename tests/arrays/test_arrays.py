"""`device_array` and `device_array_from_ptr`."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import bridges
from bridges._api.loaded import loaded
from bridges._arrays import numba_arrays
from tests.support import address

RECORD = np.dtype([("a", "i4"), ("b", "f8")], align=True)


@pytest.fixture(autouse=True)
def _installed():
    bridges.install("cupy")


def described(array):
    names = (
        "shape",
        "strides",
        "dtype",
        "size",
        "ndim",
        "nbytes",
        "alloc_size",
        "flags",
        "_numba_type_",
    )
    return type(array), *(getattr(array, name) for name in names)


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    shape=st.lists(st.integers(0, 4), max_size=4).map(tuple),
    dtype=st.sampled_from([np.uint8, "f4", float, np.complex64, "M8[s]", RECORD, bool]),
    order=st.sampled_from("CF"),
)
def test_it_is_the_array_that_numba_makes(cuda, shape, dtype, order):
    ours = bridges.device_array(shape, dtype, order=order)
    assert described(ours) == described(cuda.device_array(shape, dtype, order=order))


@pytest.mark.parametrize("shape", [6, np.int64(6), [6], (np.int32(6),), np.array([6])])
def test_shapes_as_people_give_them(shape):
    assert bridges.device_array(shape, [("x", "f4")]).shape == (6,)


def test_it_works_like_any_numba_array(cuda):
    host, stream = np.arange(12.0).reshape(3, 4), cuda.stream()
    array = bridges.device_array((3, 4), stream=stream)
    array.copy_to_device(host)
    stream.synchronize()
    assert array.stream is stream and array[1, 2] == 6
    assert (array.reshape(12)[2:5].copy_to_host() == [2, 3, 4]).all()
    assert array.__cuda_array_interface__["data"][0] in bridges.current_pool().allocations
    assert bridges.device_array((3, 4), strides=(64, 8)).alloc_size == 160


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"shape": -1}, ValueError),
        ({"shape": (2, -3)}, ValueError),
        ({"shape": 2.0}, TypeError),
        ({"shape": (2.0, 3)}, TypeError),
        ({"shape": "6"}, TypeError),
        ({"shape": None}, TypeError),
        ({"shape": (1 << 40, 1 << 40)}, ValueError),
        ({"shape": 1 << 50}, bridges.OutOfMemoryError),
        ({"dtype": "float31"}, TypeError),
        ({"dtype": object}, TypeError),
        ({"strides": (8,)}, ValueError),
        ({"strides": (-24, 8)}, ValueError),
        ({"strides": (24.5, 8)}, TypeError),
        ({"order": "K"}, ValueError),
        ({"stream": "fast"}, TypeError),
    ],
)
def test_bad_arguments_change_nothing(arguments, error):
    bridges.device_array(2), bridges.device_array((2, 3))  # so that the cache has their twins
    with pytest.raises(error):
        bridges.device_array(**{"shape": (2, 3), **arguments})
    assert bridges.snapshot().live_bytes == 0


def test_varied_shapes_fill_no_cache_without_bound(cuda):
    numbas = cuda.cudadrv.dummyarray.Array.from_desc.cache_info
    bridges.device_array(1)
    before = numbas().currsize
    for length in range(6000):
        bridges.device_array((length, 0))
    assert numbas().currsize == before
    assert loaded.arrays._cached.cache_info().currsize <= 4096


def test_a_numba_with_other_private_parts_gets_the_public_constructor(cuda, monkeypatch):
    assert bridges.device_array(1) is not None and loaded.arrays.fast
    kind = cuda.cudadrv.devicearray.DeviceNDArray
    original = kind.__init__

    def newer(self, *args, **kwargs):
        original(self, *args, **kwargs)
        self.novelty = 1

    monkeypatch.setattr(kind, "__init__", newer)
    monkeypatch.setattr(loaded, "arrays", numba_arrays.Arrays(loaded.arrays.numba))
    assert bridges.device_array(3).novelty == 1


def test_with_no_pool_it_is_numbas_own(cuda):
    bridges.uninstall()
    assert described(bridges.device_array((2, 3))) == described(cuda.device_array((2, 3)))


def test_from_ptr_views_the_memory_and_does_not_free_it(cuda):
    source = cuda.to_device(np.arange(6.0))
    view = bridges.device_array_from_ptr(address(source), (2, 3))
    assert (view.copy_to_host() == [[0, 1, 2], [3, 4, 5]]).all()
    assert bridges.device_array_from_ptr(address(source), 3, strides=16)[2] == 4
    del view
    assert bridges.snapshot().live_bytes == 48


def test_from_ptr_keeps_the_owner_and_finalizes_after_the_last_view(cuda):
    source, calls = cuda.device_array(6), []
    owner = weakref.ref(source)
    array = bridges.device_array_from_ptr(
        address(source), 6, finalizer=lambda: calls.append(1), owner=source
    )
    piece = array[2:][1:]
    del source, array
    gc.collect()
    assert owner() is not None and not calls
    del piece
    assert owner() is None and calls == [1]


@pytest.mark.parametrize(("dtype", "unit"), [(np.datetime64, "ms"), ("M8", "ms"), ("M8[ns]", "ns")])
def test_from_ptr_datetime_units(cuda, dtype, unit):
    source = cuda.to_device(np.array([1500]))
    view = bridges.device_array_from_ptr(address(source), 1, dtype)
    assert view.copy_to_host()[0] == np.datetime64(1500, unit)


def test_from_ptr_refuses_memory_that_cannot_be_the_array(cuda):
    source, host, calls = cuda.device_array(6), np.zeros(6), []
    for ptr, nelem, message in [
        (0, 6, "null pointer"),
        (host.ctypes.data, 6, "host memory"),
        (address(source), 7, "needs 56 bytes.*ends after 48"),
        (address(source) + 8, 6, "ends after 40"),
        (-8, 6, "ptr"),
    ]:
        with pytest.raises(ValueError, match=message):
            bridges.device_array_from_ptr(ptr, nelem, finalizer=lambda: calls.append(1))
    assert not calls
    assert bridges.device_array_from_ptr(0, 0).size == 0
