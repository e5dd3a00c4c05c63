"""Slices, copies, fills and the rest of everyday Numba give what they give without us."""

import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numba import cuda

import bridges
from tests import layouts
from tests.launches import launches
from tests.support import FAKE, allocate, peek

MANY = settings(max_examples=200, suppress_health_check=list(HealthCheck))
HOSTS = st.builds(
    lambda shape, dtype, order: np.arange(np.prod(shape)).astype(dtype).reshape(shape, order=order),
    st.lists(st.sampled_from([1, 2, 3, 5]), min_size=1, max_size=3).map(tuple),
    st.sampled_from(["u1", "f4", "c16", "M8[s]", [("a", "i4"), ("b", "f8")]]),
    st.sampled_from("CF"),
)
ODD_KEYS = st.sampled_from([None, ..., True, 1.0, 9, (0,) * 4, [0], np.s_[::0], np.int64(0), "a"])


def both_ways(program):
    """The outcome of `program` without us, and then twice with us."""
    outcomes = []
    for install in (bridges.uninstall, bridges.install, bridges.install):
        install()
        try:
            with warnings.catch_warnings(action="ignore"):
                outcomes.append(repr(program()))
        except Exception as error:
            outcomes.append(f"{type(error).__name__}: {error}")
    assert outcomes == [outcomes[0]] * 3
    return outcomes[0]


def described(part, whole):
    if not hasattr(part, "gpu_data"):
        return part
    offset = peek(part) - peek(whole) if part.size else None
    layout = part.shape, part.strides, part.dtype, part.flags, part.alloc_size, part.gpu_data.size
    return type(part), layout, offset, part._numba_type_, part.stream is whole.stream


@MANY
@given(host=HOSTS, has_stream=st.booleans(), data=st.data())
def test_slices_and_their_slices(host, has_stream, data):
    keys = [data.draw(layouts.keys(host.shape) | ODD_KEYS), data.draw(layouts.keys((2, 2)))]

    def program():
        whole = cuda.to_device(host, stream=cuda.stream() if has_stream else 0)
        part = whole[keys[0]]
        try:
            return described(part, whole), described(part[keys[1]], whole)
        except Exception as error:
            return described(part, whole), type(error)

    assert "Error:" not in both_ways(program) or not isinstance(keys[0], tuple) or len(keys[0]) > 3


@pytest.mark.parametrize("dtype", ["i4", np.dtype("i4", metadata={"unit": "m"}), "M8[s]"])
def test_a_slice_has_the_very_dtype_and_the_strides_that_numba_gives_it(dtype):
    def program():
        cuda.to_device(np.zeros((2, 3, 5), "M8[1000ms]", "F"))[1:]
        whole = cuda.to_device(np.zeros((2, 3, 5), dtype, "F"))
        return whole[1:].dtype.str, whole[1:].dtype.metadata, described(whole[:, :, 1], whole)

    assert both_ways(program).startswith("(")


@MANY
@given(host=HOSTS, method=st.sampled_from(["reshape(-1)", "ravel()", "squeeze()", "view('u1')"]))
def test_other_views(host, method):
    def program():
        whole = cuda.to_device(host)
        return described(eval(f"whole.{method}"), whole)

    assert both_ways(program).startswith("(") or not host.flags.c_contiguous


@MANY
@given(host=HOSTS, other=HOSTS, data=st.data())
def test_copies_into_an_existing_array(host, other, data):
    source = data.draw(st.sampled_from([host[::-1].copy("A"), host[::-1], host.T.copy().T, other]))
    is_on_gpu, has_stream = data.draw(st.booleans()), data.draw(st.booleans())

    def program():
        target, stream = cuda.to_device(host), cuda.stream() if has_stream else 0
        cuda.to_device(cuda.to_device(source) if is_on_gpu else source, stream, to=target)
        cuda.synchronize()
        return target.copy_to_host()

    is_alike = (source.dtype, source.shape, source.strides) == (
        host.dtype,
        host.shape,
        host.strides,
    )
    assert both_ways(program) == repr(source) or not is_alike


def test_a_copy_on_a_stream_keeps_both_arrays_out_of_reuse(fake):
    pool = bridges.install("cupy")
    stream = fake.new_stream(non_blocking=True)
    arrays = [allocate("numba", 4096) for _ in range(2)]
    addresses, earlier = set(map(peek, arrays)), fake.run(0, 0, stream)
    arrays[0].copy_to_device(arrays[1], cuda.external_stream(stream))
    del arrays
    assert not addresses & {peek(allocate("numba", 4096)) for _ in range(300)}
    assert not earlier.done and pool.snapshot().held_bytes >= 2 * 4096


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["?", "i1", "f4", "c8"])
def test_fills(dtype):
    def program():
        array = cuda.to_device(np.ones((3, 4), dtype))
        array[key] = value
        return array.copy_to_host()

    keys = np.s_[:], np.s_[1], np.s_[:, 1], np.s_[1:, ::2], np.s_[1, 2]
    for key, value in zip(keys, (0, 300, -2.5, np.float32(7), True), strict=True):  # noqa: B007
        assert both_ways(program).startswith("array")


@pytest.mark.parametrize("is_on_a_stream", [True, False])
def test_a_fill_waits_only_where_numba_does(fake, is_on_a_stream):
    def program():
        array = cuda.device_array((3, 4), stream=cuda.stream() if is_on_a_stream else 0)
        with launches() as seen:
            array[1:] = 5
        return len(seen), fake.work[-1].done

    assert both_ways(program) == repr((1, not is_on_a_stream))


def test_forall_launches_what_numba_would():
    @cuda.jit
    def nothing(values, number):
        pass

    def program():
        arrays = [cuda.device_array(4, dtype) for dtype in "fd"]
        with launches() as seen:
            for count, tpb, number in ((5000, 0, 1), (70, 32, 1), (0, 0, 1), (9, 0, 2**63)) * 2:
                for array in arrays:
                    nothing.forall(count, tpb)(array, number)
        return [(kernel, sizes) for _, kernel, sizes, *_ in seen]

    assert both_ways(program).startswith("[(")


def test_ufuncs_and_reductions():
    @cuda.vectorize(["f4(f4, f4)"])
    def add(a, b):
        return a + b

    total = cuda.reduce(lambda a, b: a + b)

    def program():
        array = cuda.to_device(np.arange(1024, dtype="f4"))
        result = add(array[1:], array[:-1])
        summed = float(total(result))
        return result.shape, FAKE or summed

    assert both_ways(program) == repr(((1023,), FAKE or 1023.0**2))


def test_a_device_still_cannot_be_switched_inside_a_function_that_has_one(fake):
    @cuda.require_context
    def switch():
        cuda.select_device(1)

    assert "Cannot switch" in both_ways(switch)
