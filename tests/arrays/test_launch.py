"""The short way of a launch does exactly what Numba's own would."""

import pickle
import threading
import warnings

import cupy
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numba import cuda

import bridges
from bridges._cuda import api
from tests import layouts
from tests.launches import launches
from tests.support import address, allocate

SCALARS = st.one_of(
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(),
    st.complex_numbers(),
    *(
        st.binary(min_size=16, max_size=16).map(lambda raw, t=name: np.frombuffer(raw, t)[0])
        for name in "i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16".split()
    ),
    st.booleans().map(np.bool_),
)


def nothing(first, second):
    pass


KERNEL = cuda.jit(nothing)


def ways(launch, *arguments):
    """Whose launch each of two calls ends in."""
    with launches() as seen:
        launch(*arguments)
        launch(*arguments)
    return [way for way, *_ in seen]


def outcome(launch, *arguments):
    with warnings.catch_warnings(record=True, action="always") as warned:
        try:
            launch(*arguments)
        except Exception as error:
            return type(error), str(error)
    return [str(warning.message) for warning in warned]


@pytest.fixture(autouse=True)
def _installed():
    bridges.install()
    cuda.current_context()
    api.start()


def compare(launch, *arguments):
    """Launch by Numba's way and then twice with ours on. Returns whether ours was taken."""
    with launches() as seen:
        bridges.install(fast_launch=False)
        theirs = outcome(launch, *arguments)
        bridges.install(fast_launch=True)
        for _ in range(2):
            ours = outcome(launch, *arguments)
            assert ours == theirs or (ours == [] and isinstance(theirs, list))  # It had compiled.
    assert all(each[1:] == seen[0][1:] for each in seen), seen
    return bool(seen) and seen[-1][0] == "ours"


@pytest.mark.parametrize("library", [*layouts.LIBRARIES, "view"])
@settings(max_examples=120, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_an_array_is_passed_with_the_bytes_that_numba_would_pass(library, data):
    whole, view = data.draw(layouts.host_arrays(backwards=library != "torch"))
    array = layouts.on_gpu("cupy" if library == "view" else library, whole, view)
    array = bridges.to_numba(array) if library == "view" else array
    is_given_a_view = library == "cupy" and min(view.strides, default=0) < 0
    assert compare(KERNEL[(2, 3), (4, 1, 2), 0, 16], array, 7) or is_given_a_view


@pytest.mark.parametrize("fast_launch", [True, False])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dtype": np.dtype("i4")},
        {"strides": (0, 4)},
        {"ndim": 1, "shape": (6,), "strides": (4,)},
    ],
    ids=str,
)
def test_what_is_assigned_to_a_new_array_counts_as_it_does_in_numba(changes, fast_launch):
    bridges.install(fast_launch=fast_launch)
    launch = KERNEL[1, 1]
    launch(cuda.device_array((2, 3), "f4"), 7)
    ours = cuda.device_array((2, 3), "f4")
    theirs = cuda.device_array.__wrapped__((2, 3), "f4")
    with launches() as seen:
        for array in (theirs, ours):
            vars(array).update(changes)
            launch(array, 7)
    assert ours._numba_type_ == theirs._numba_type_
    assert seen[0][1] == seen[1][1]


@settings(max_examples=200, suppress_health_check=list(HealthCheck))
@given(scalar=SCALARS)
def test_a_scalar_is_passed_with_the_bytes_that_numba_would_pass(scalar):
    assert compare(KERNEL[1, 1], scalar, 1.5) or scalar >= 2**63


@pytest.mark.parametrize("parameter", ["i1", "u2", "i4", "f4", "f8", "c8", "b1"])
def test_a_scalar_is_converted_to_a_written_signature_as_numba_would(parameter):
    launch = cuda.jit(f"({parameter}, u1[:])")(nothing)[1, 1]
    array = allocate("cupy", 8)
    scalars = (1, -1, 300, 2**40, 0.1, 1e300, True, 1j, np.int8(3), np.float16(2), np.float32(0.1))
    assert any([compare(launch, scalar, array) for scalar in scalars])


def test_a_kernel_configured_before_install_is_fast_until_that_is_turned_off():
    bridges.uninstall()
    launch, array = cuda.jit(nothing)[1, 1], allocate("cupy", 8)
    bridges.install()
    assert ways(launch, array, 1) == ["numba", "ours"]
    assert pickle.loads(pickle.dumps(launch)).griddim == (1, 1, 1)
    bridges.install(fast_launch=False)
    bridges.install(limit="1GiB")
    assert ways(launch, array, 1) == ["numba", "numba"]
    with pytest.raises(TypeError, match="fast_launch must be True or False"):
        bridges.install(fast_launch="no")
    bridges.install(fast_launch=True)
    assert ways(launch, array, 1) == ["ours", "ours"]
    bridges.uninstall()
    assert ways(launch, array, 1) == ["numba", "numba"]


def test_what_is_not_plain_is_left_to_numba():
    array = allocate("numba", 8)
    record = cuda.to_device(np.zeros(1, [("a", "f4")]))[0]
    for argument in ((array, 1), record, cuda.In(array), np.datetime64(1, "s")):
        assert ways(KERNEL[1, 1], argument, 1) == ["numba", "numba"]

    class Doubling:
        def prepare_args(self, ty, val, **_):
            return ty, val * 2

    assert ways(cuda.jit(extensions=[Doubling()])(nothing)[1, 1], 1, 1) == ["numba", "numba"]
    launch, called = cuda.jit(nothing)[1, 1], []
    assert ways(launch, 1, 1) == ["numba", "ours"]
    launch.pre_launch_callbacks.append(lambda kernel, config: called.append(config.args))
    assert ways(launch, 1, 2) == ["numba", "numba"] and called == [(1, 2)] * 2


@pytest.mark.gpu
def test_host_arrays_and_debug_and_cooperative_kernels_are_left_to_numba():
    def fail(values):
        if values[0]:
            raise AssertionError("not zero")

    def together(values):
        cuda.cg.this_grid().sync()

    zeros, debug = cupy.zeros(1), cuda.jit(debug=True, opt=False)(fail)
    assert ways(KERNEL[1, 1], np.zeros(2), 1) == ["numba", "numba"]
    assert ways(debug[1, 1], zeros) == ["numba", "numba"]
    with pytest.raises(AssertionError, match="not zero"):
        debug[1, 1](zeros + 1)
    assert ways(cuda.jit(together)[1, 1], zeros) == ["numba", "numba"]


def test_mistakes_get_numbas_own_errors():
    array = allocate("cupy", 8)
    assert compare(KERNEL[1, 1], array, 1)
    for launch, arguments in (
        (KERNEL[0, 1], (array, 1)),
        (KERNEL[-1, 1], (array, 1)),
        (KERNEL[1, 1], (array,)),
        (KERNEL[1, 1], (array, {})),
    ):
        assert not compare(launch, *arguments) and type(outcome(launch, *arguments)) is tuple


def test_a_new_overload_and_a_recompilation_are_noticed():
    kernel, array = cuda.jit(["(f8, u1[:])", "(c8, c8)"])(nothing), allocate("numba", 8)
    assert compare(kernel[1, 1], 1, array)
    kernel.disable_compile(False)
    kernel.compile("(i8, u1[::1])")
    assert ways(kernel[1, 1], 1, array) == ["numba", "ours"] and compare(kernel[1, 1], 1, array)
    kernel.recompile()
    assert ways(kernel[1, 1], 1, array) == ["numba", "ours"] and compare(kernel[1, 1], 1, array)
    assert compare(KERNEL.forall(10, tpb=5), 1, array)


def test_the_launch_waits_for_cupys_stream_and_the_host_does_not(fake):
    array, stream = allocate("cupy", 8), cuda.external_stream(fake.new_stream(non_blocking=True))
    with cupy.cuda.Stream(non_blocking=True) as producer, launches() as seen:
        for _ in range(2):
            written = fake.run(address(array), 8, producer.ptr)
            KERNEL[1, 1, stream](array, 1j)
            assert written in fake.on_stream(int(stream))
    assert seen[-1][0] == "ours" and fake.host_waits == 0


@pytest.mark.gpu
def test_threads_launch_one_kernel_with_their_own_arguments():
    @cuda.jit
    def add(total, amount):
        total[0] += amount

    def work(total, amount):
        for _ in range(2000):
            add[1, 1](total, amount)

    totals = [cupy.zeros(1, np.int64) for _ in range(4)]
    add[1, 1](totals[0], 0)
    threads = [threading.Thread(target=work, args=(totals[n], n + 1)) for n in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert [int(total[0]) for total in totals] == [2000, 4000, 6000, 8000]


@pytest.mark.gpu
def test_a_launch_waits_for_pytorchs_stream_and_leaves_autograd_alone():
    import torch

    @cuda.jit
    def read(out, values):
        out[0] = values[0]

    bridges.install()
    out, loose = cupy.zeros(1, "f4"), cupy.cuda.Stream(non_blocking=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(1, device="cuda", requires_grad=True)
        for value in (2, 3, 4):
            torch.cuda._sleep(50_000_000)
            y = (x * value).exp()
            read[1, 1, cuda.external_stream(loose.ptr)](out, y.detach())
            loose.synchronize()
            assert float(out[0]) == pytest.approx(np.exp(value))
            y.backward()  # This raises if anything has counted as a write to `y`.


def test_a_huge_integer_does_not_choose_the_kernel_for_small_ones():
    bridges.install()
    kernel = cuda.jit(nothing)
    for number in (2**63 + 1, 5):
        kernel[1, 1](number, 1.0)
    assert [str(signature[0]) for signature in kernel.signatures] == ["uint64", "int64"]


def test_an_extension_may_pass_what_we_cannot_read():
    class Ragged:
        _numba_type_ = cuda.types.uint8[::1]

        def __init__(self):
            self.flat = allocate("numba", 8)

        @property
        def __cuda_array_interface__(self):
            raise ValueError("this is not one array")

    class Flatten:
        def prepare_args(self, kind, value, **_):
            return kind, getattr(value, "flat", value)

    bridges.install()
    cuda.extending.typeof_impl.register(Ragged)(lambda value, _: value._numba_type_)
    kernel = cuda.jit("(u1[::1], f8)", extensions=[Flatten()])(nothing)
    assert ways(kernel[1, 1], Ragged(), 1.0) == ["numba", "numba"]
