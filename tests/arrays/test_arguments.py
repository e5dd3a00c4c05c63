"""Another library's array that reaches a kernel is kept until the GPU is done with it."""

import gc
import weakref

import cupy
import numpy as np
import pytest

import bridges
from bridges._pool import borrowed
from tests.support import MIB, Exporter, address, allocate, launch

pytestmark = pytest.mark.fake
WAYS = {
    "bare": lambda cuda, array: array,
    "in a tuple": lambda cuda, array: (1, array),
    "with a hint": lambda cuda, array: cuda.In(array),
    "as_cuda_array": lambda cuda, array: cuda.as_cuda_array(array),
    "a slice of a slice": lambda cuda, array: cuda.as_cuda_array(array)[1:][1:],
    "to_numba": lambda cuda, array: bridges.to_numba(array),
}


@pytest.fixture(scope="module")
def kernel():
    from numba import cuda

    return cuda.jit(lambda values: None)


@pytest.fixture
def cuda():
    from numba import cuda

    return cuda


def foreign(kind, nbytes=MIB):
    """An array from before `install()`, and a function that says whether its memory is taken."""
    pool = cupy.cuda.MemoryPool()
    array = cupy.ndarray(nbytes, np.uint8, pool.malloc(nbytes))
    return array if kind == "cupy" else Exporter(array, nbytes), lambda: pool.used_bytes() > 0


def use(fake, cuda, kernel, argument):
    stream = fake.new_stream(non_blocking=True)
    for _ in range(2):  # The second launch takes the short way, where there is one.
        kernel[1, 1, cuda.external_stream(stream)](argument)
    return fake.on_stream(stream)


def churn():
    for _ in range(3):
        for _ in range(200):
            allocate("cupy", 512)
        bridges.snapshot()


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["cupy", "exporter"])
def test_it_is_kept_until_a_fence_has_passed(fake, cuda, kernel, kind, way, fast):
    array, is_taken = foreign(kind)
    bridges.install("driver", fast_launch=fast)
    use(fake, cuda, kernel, WAYS[way](cuda, array))
    del array
    gc.collect()
    churn()
    assert is_taken() and fake.host_waits == 0
    fake.finish()
    churn()
    assert not is_taken()


def test_a_view_from_before_install_is_kept_too(fake, cuda, kernel):
    array, is_taken = foreign("cupy")
    view = cuda.as_cuda_array(array)[1:]
    bridges.install("driver")
    use(fake, cuda, kernel, view)
    del array, view
    gc.collect()
    assert is_taken()
    bridges.trim()
    assert not is_taken()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["cupy", "exporter"])
def test_with_safety_off_nothing_is_kept(fake, cuda, kernel, kind, way):
    array, is_taken = foreign(kind)
    bridges.install("driver", stream_safe=False)
    use(fake, cuda, kernel, WAYS[way](cuda, array))
    del array
    gc.collect()
    assert not is_taken()


@pytest.mark.parametrize("way", WAYS)
def test_what_the_program_still_holds_is_borrowed_only_once(fake, cuda, kernel, way):
    array, _ = foreign("cupy", 32 * MIB)
    bridges.install("driver", hold_limit="16MiB")
    for _ in range(100):
        use(fake, cuda, kernel, WAYS[way](cuda, array[1:]))
    assert not borrowed.loans.on(0).held.count() and not fake.host_waits


@pytest.mark.parametrize("stream", ["default", "side"])
def test_a_dropped_cupy_array_goes_at_once_if_its_kernel_has_ended(fake, cuda, kernel, stream):
    array, is_taken = foreign("cupy", 32 * MIB)
    bridges.install("driver")
    handle = 0 if stream == "default" else fake.new_stream(non_blocking=True)
    fake.finish([launch(fake, array, handle)])
    fake.run(0, 0, handle)
    del array
    assert not is_taken()


@pytest.mark.parametrize("ending", [bridges.trim, bridges.uninstall])
@pytest.mark.parametrize("kind", ["cupy", "exporter"])
def test_trim_and_uninstall_let_go_of_what_was_still_held(fake, cuda, kernel, kind, ending):
    array, is_taken = foreign(kind)
    bridges.install("driver")
    running = use(fake, cuda, kernel, array)
    ending()
    del array
    gc.collect()
    assert not is_taken() and all(work.done for work in running)


def test_a_wrapper_in_a_reference_cycle_is_collected(fake, cuda, kernel):
    array, is_taken = foreign("exporter")
    array.itself = array
    bridges.install("driver")
    fake.finish(use(fake, cuda, kernel, array))
    del array
    bridges.snapshot()
    gc.collect()
    assert not is_taken()


def test_an_array_that_refers_to_its_own_view_is_collected():
    array, is_taken = foreign("exporter")
    bridges.install("driver", hold_limit=0)
    array.view = bridges.to_numba(array)
    del array
    gc.collect()
    assert not is_taken()


def test_a_graph_keeps_a_bare_argument(fake, cuda, kernel):
    array, is_taken = foreign("exporter")
    bridges.install("driver")
    use(fake, cuda, kernel, array)
    with bridges.capture(stream := cuda.stream()) as graph:
        kernel[1, 1, stream](array)
    del array
    gc.collect()
    bridges.trim()
    assert is_taken()
    graph.close()
    bridges.trim()
    assert not is_taken()


@pytest.mark.parametrize("way", ["bare", "as_cuda_array", "a slice of a slice", "a copy"])
def test_pytorch_is_told_of_a_stream_that_follows_the_users(fake, cuda, kernel, way):
    bridges.install()
    tensor, stream = allocate("torch", 64), cuda.external_stream(fake.new_stream(non_blocking=True))
    if way == "a copy":
        fake.run(0, 0, stream)
        cuda.as_cuda_array(tensor).copy_to_host(stream=stream)
    else:
        kernel[1, 1, stream](WAYS[way](cuda, tensor))
    (told,) = tensor.untyped_storage().streams
    assert told != int(stream) and fake.on_stream(int(stream)) <= fake.on_stream(told)
    storage = weakref.ref(tensor.untyped_storage())
    del tensor
    gc.collect()
    assert storage() is None


def test_as_cuda_array_returns_and_waits_as_numbas_own_does(fake, cuda):
    def described(sync):
        stream = fake.new_stream(non_blocking=True)
        array = Exporter(allocate("cupy", 64), 4, typestr="<f4", strides=(8,), stream=stream)
        written = fake.run(address(array.source), 64, stream)
        view = cuda.as_cuda_array(array, sync=sync)
        assert view.gpu_data.owner is array is view[1:][1:].gpu_data.owner
        assert int(view.stream) == stream and address(view[1:]) == address(array.source) + 8
        return type(view), view.shape, view.strides, view.dtype, view.gpu_data.size, written.done

    theirs = described(True), described(False)
    bridges.install()
    assert (described(True), described(False)) == theirs and theirs[0] != theirs[1]
    with pytest.raises(NotImplementedError, match="Masked"):
        cuda.as_cuda_array(Exporter(allocate("cupy", 8), mask=object()))


def test_a_tensor_that_is_assigned_or_copied_from_is_protected(fake, cuda, monkeypatch):
    monkeypatch.setattr(cuda.dispatcher.ForAll, "_compute_thread_per_block", lambda *_: 32)
    bridges.install()
    stream = cuda.external_stream(fake.new_stream(non_blocking=True))
    assigned, copied = allocate("torch", 64), allocate("torch", 64)
    bridges.to_numba(allocate("cupy", 64), stream=stream)[:] = assigned
    allocate("numba", 64).copy_to_device(cuda.as_cuda_array(copied))
    assert assigned.untyped_storage().streams and copied.untyped_storage().streams
