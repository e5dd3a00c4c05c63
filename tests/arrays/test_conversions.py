"""An array that crosses to another library has NumPy's values there, or is refused."""

import copy
import pickle

import cupy
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import bridges
from tests import layouts
from tests.layouts import LIBRARIES, at_its_address
from tests.support import FAKE, Exporter, address, allocate

CONVERT = {"numba": bridges.to_numba, "cupy": bridges.to_cupy, "torch": bridges.to_torch}
HEALTH = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]


@pytest.fixture(autouse=True)
def _installed():
    bridges.install()


def assert_same(array, expected):
    if hasattr(array, "data_ptr"):
        readings = [array.cpu().numpy()]
    elif isinstance(array, np.generic):
        readings = [array]
    else:
        readings = [at_its_address(array)]
    if hasattr(array, "gpu_data"):
        interface = array.__cuda_array_interface__
        readings.append(at_its_address(bridges.to_cupy(Exporter(array, **interface))))
        if min(array.strides, default=0) >= 0:
            readings.append(array.copy_to_host())
    for values in readings:
        np.testing.assert_array_equal(values, expected, strict=True)


def operations(shape):
    """Each takes an array of any library, NumPy included."""
    size, axes = int(np.prod(shape)), range(-len(shape), len(shape))
    shapes = [(-1,), (size,), shape[::-1], (1, *shape), (size, 1), (2, -1)]
    return st.one_of(
        layouts.keys(shape).map(lambda key: lambda x: x[key]),
        st.builds(
            lambda new, order: lambda x: x.reshape(new, order=order),
            st.sampled_from(shapes),
            st.sampled_from("CFA"),
        ),
        st.sampled_from("CFA").map(lambda order: lambda x: x.ravel(order=order)),
        st.sampled_from([None, *axes]).map(lambda axis: lambda x: x.squeeze(axis)),
        st.just(lambda x: x.view(np.uint8)),
        st.just(copy.deepcopy),
    )


@pytest.mark.parametrize("source", LIBRARIES)
@pytest.mark.parametrize("target", LIBRARIES)
@settings(max_examples=150, suppress_health_check=HEALTH)
@given(data=st.data())
def test_every_pair_of_libraries_agrees_with_numpy(source, target, data):
    whole, expected = data.draw(layouts.host_arrays(backwards=source != "torch"))
    original = layouts.on_gpu(source, whole, expected)
    axes = zip(expected.shape, expected.strides, strict=True)
    if target == "torch" and expected.size and any(n > 1 and step < 0 for n, step in axes):
        with pytest.raises(ValueError, match="negative strides"):
            bridges.to_torch(original)
        return
    array = CONVERT[target](original)
    assert_same(array, expected)
    for _ in range(3 if target == "numba" else 0):
        operation = data.draw(operations(expected.shape))
        try:
            result = operation(expected)
        except (ValueError, IndexError):
            continue
        try:
            array = operation(array)
        except NotImplementedError:  # It is refused only where NumPy had to make a copy.
            assert not np.shares_memory(result, expected) or not result.flags.forc
            return
        except (ValueError, IndexError):  # Numba changes the size of a dtype in fewer layouts.
            assert result.dtype != expected.dtype
            return
        assert_same(array, result)
        # A copy of NumPy's has other strides than ours, and so later orders of "A" would differ.
        if isinstance(result, np.generic) or not np.shares_memory(result, expected):
            return
        expected = result
    assert_same(bridges.to_cupy(array), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("target", LIBRARIES)
@pytest.mark.parametrize("source", LIBRARIES)
def test_a_write_through_a_view_reaches_the_original(source, target):
    whole = np.arange(24.0)
    expected = whole.reshape(4, 6).T[1:]
    original = layouts.on_gpu(source, whole, expected)
    CONVERT[target](original)[1::2, 2] = expected[1::2, 2] = -1
    assert_same(bridges.to_cupy(original), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("convert", [bridges.to_numba, bridges.to_cupy])
@pytest.mark.parametrize("library", LIBRARIES)
def test_views_that_overlap_are_assigned_as_in_numpy(library, convert):
    expected = np.arange(1 << 22, dtype=np.float32)
    original = layouts.on_gpu(library, expected, expected)
    # Between two contiguous arrays, CuPy itself copies without looking for an overlap.
    convert(original[2::2])[:] = convert(original[:-2:2])
    expected[2::2] = expected[:-2:2].copy()
    convert(original)[::-1] = convert(original)
    assert_same(bridges.to_cupy(original), expected[::-1])


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("library", ["numba", "cupy"])
def test_pytorch_sees_that_two_views_overlap(library, before):
    if before:
        bridges.uninstall()
    original = allocate(library, 64)
    bridges.install()
    first, second = bridges.to_torch(original[1:]), bridges.to_torch(original[:-1])
    assert first.untyped_storage() is second.untyped_storage()
    assert (address(first), address(second)) == (address(original) + 1, address(original))
    if not FAKE:
        with pytest.raises(RuntimeError, match="single memory location"):
            first.copy_(second)
    del original, first, second
    assert not bridges.current_pool().allocations


@pytest.mark.gpu
def test_a_value_is_broadcast_into_a_view_whatever_its_order():
    expected, original = np.zeros((2, 3, 4)), cupy.zeros((2, 3, 4))
    value = np.asfortranarray(np.arange(12.0).reshape(3, 4))
    bridges.to_numba(original)[:, ::-1] = expected[:, ::-1] = value
    assert_same(original, expected)
    with pytest.raises(ValueError, match="cannot assign"):
        bridges.to_numba(original)[0] = np.zeros(3)


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("library", ["numba", "cupy", "torch", "rmm"])
def test_cupy_sees_that_two_views_overlap(library, before):
    if before:
        bridges.uninstall()
    whole = allocate(library, 64)
    bridges.install()
    numbas = bridges.to_numba(whole)
    first, second = bridges.to_cupy(numbas[8:40]), bridges.to_cupy(bridges.to_numba(whole)[32:])
    assert cupy.may_share_memory(first, second)
    assert cupy.may_share_memory(first, whole if library == "cupy" else bridges.to_cupy(whole))
    assert not cupy.may_share_memory(first, bridges.to_cupy(numbas[40:]))


def test_a_deep_copy_has_memory_of_its_own_and_a_pickle_is_refused(cuda):
    original = cuda.to_device(np.arange(4.0))
    duplicate = copy.deepcopy(bridges.to_numba(bridges.to_cupy(original)))
    duplicate.copy_to_device(np.zeros(4))
    assert original.copy_to_host().tolist() == [0, 1, 2, 3] and not duplicate.copy_to_host().any()
    for action in (copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="copy_to_host"):
            action(original)


def test_a_copy_into_a_strided_host_array_leaves_its_gaps_alone(cuda):
    host = np.zeros(8)
    bridges.to_numba(cuda.to_device(np.arange(1.0, 9)))[::2].copy_to_host(host[::2])
    assert host.tolist() == [1, 0, 3, 0, 5, 0, 7, 0]


def test_bytes_in_the_other_order_are_refused(cuda):
    array = cuda.to_device(np.arange(4, dtype=">f4"))
    assert bridges.to_numba(array).copy_to_host().tolist() == [0, 1, 2, 3]
    for convert in (bridges.to_cupy, *[bridges.to_torch] * (not FAKE)):
        with pytest.raises(TypeError, match="other order"):
            convert(array)


def test_indices_that_numba_has_no_meaning_for_are_refused():
    view = bridges.to_numba(allocate("cupy", 8))
    for key, error in ((8, IndexError), ((0, 0), IndexError), ([1], TypeError), (True, TypeError)):
        with pytest.raises(error):
            view[key]
