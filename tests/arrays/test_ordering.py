"""A kernel or a view waits for its array's producer, whatever is being captured."""

import contextlib

import cupy
import pytest

import bridges
from tests.support import address, allocate

pytestmark = pytest.mark.fake


@pytest.fixture
def kernel(cuda):
    bridges.install()
    kernel = cuda.jit(lambda values: None)
    kernel[1, 1](allocate("cupy", 8))
    kernel[1, 1](allocate("torch", 8))
    return kernel


@contextlib.contextmanager
def capturing(non_blocking):
    stream = cupy.cuda.Stream(non_blocking=non_blocking)
    stream.begin_capture()
    yield stream
    stream.end_capture()


@pytest.mark.parametrize("non_blocking", [True, False])
@pytest.mark.parametrize("convert", [lambda array, stream: array, bridges.to_numba])
def test_the_wait_is_made_beside_an_unrelated_capture(fake, cuda, kernel, convert, non_blocking):
    array, stream = allocate("cupy", 8), cuda.external_stream(fake.new_stream(non_blocking=True))
    written = fake.run(address(array), 8)
    with capturing(non_blocking):
        kernel[1, 1, stream](convert(array, stream=stream))
    assert written in fake.on_stream(int(stream)) and not fake.host_waits


@pytest.mark.parametrize("non_blocking", [True, False])
def test_work_from_before_a_capture_ends_before_its_graph_can_run(fake, cuda, kernel, non_blocking):
    tensor = allocate("torch", 8)
    written = fake.run(address(tensor), 8)
    with capturing(non_blocking) as stream:
        kernel[1, 1, cuda.external_stream(stream.ptr)](tensor)
    assert written.done


def test_the_default_stream_is_refused_for_an_array_that_a_graph_writes(kernel):
    with capturing(non_blocking=True) as stream, stream:
        with pytest.raises(bridges.BridgesError, match="outside that graph"):
            bridges.to_numba(allocate("cupy", 8))


def test_a_view_on_the_default_stream_is_ordered_while_a_blocking_stream_captures(fake):
    bridges.install()
    with cupy.cuda.Stream(non_blocking=True) as producer:
        array = allocate("cupy", 8)
        written = fake.run(address(array), 8, producer.ptr)
        with capturing(non_blocking=False):
            bridges.to_numba(array)
    assert written.done


def test_a_second_stream_joins_the_capture_that_writes_its_array(fake):
    bridges.install()
    other = fake.new_stream(non_blocking=True)
    with capturing(non_blocking=True) as stream, stream:
        bridges.to_numba(allocate("cupy", 8), stream=other)
        assert fake.captures[other] == fake.captures[stream.ptr]
