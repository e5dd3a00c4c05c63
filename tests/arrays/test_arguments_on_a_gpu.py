"""Real tensors, columns and JAX arrays as the arguments of real kernels."""

import gc
import importlib

import cupy
import pytest

import bridges
from tests.races import delay
from tests.support import GIB, MIB, MLIR, script

pytestmark = pytest.mark.gpu
WAYS = {"bare": lambda cuda, x: x, "as_cuda_array": lambda cuda, x: cuda.as_cuda_array(x)[1:]}
RACE = """
    import cupy, numpy as np, bridges
    from numba import cuda
    from tests.races import delay

    @cuda.jit
    def read(out, values):
        out[0] = values[0]

    def wrong_trials(make, convert):
        loose = cupy.cuda.Stream(non_blocking=True)
        stream, out, wrong = cuda.external_stream(loose.ptr), cupy.zeros(1, "f4"), 0
        for trial in range(6):
            array = make(1)
            cuda.synchronize()
            argument = convert(array)
            delay(loose, 30_000_000)
            read[1, 1, stream](out, argument)
            del array, argument
            others = [make(2) for _ in range(4)]
            cuda.synchronize()
            wrong += int(out[0] != 1)
            del others
        return wrong

    def check(make):
        for convert in (lambda x: x, cuda.as_cuda_array):
            for fast in (True, False):
                bridges.install(stream_safe=True, fast_launch=fast)
                assert wrong_trials(make, convert) == 0
            bridges.install(stream_safe=False)
            twins.append(wrong_trials(make, convert))

    twins = []
"""


@pytest.fixture
def torch():
    return importlib.import_module("torch")


@pytest.mark.alone
@pytest.mark.parametrize("name", ["auto", "driver"])
def test_a_tensor_or_an_older_cupy_array_dropped_under_a_kernel_keeps_its_values(name):
    script(f"""{RACE}
    bridges.install({name!r})
    import torch
    check(lambda value: torch.full((1 << 20,), float(value), device="cuda"))
    assert any(twins), "this test cannot see the race"
    twins.clear()

    def from_another_pool(value, pool=cupy.cuda.MemoryPool()):
        with cupy.cuda.using_allocator(pool.malloc):
            return cupy.full(1 << 20, value, "f4")

    check(from_another_pool)
    assert any(twins), "this test cannot see the race"
    """)


@pytest.mark.alone
@pytest.mark.cudf
def test_a_column_dropped_under_a_kernel_keeps_its_values():
    script(f"""{RACE}
    import cudf
    bridges.install()
    index = cudf.RangeIndex(1 << 20)
    check(lambda value: cudf.Series(np.float32(value), index=index, dtype="f4"))
    assert any(twins), "this test cannot see the race"
    """)


@pytest.mark.alone
def test_a_jax_array_is_kept_and_can_still_be_donated():
    script(f"""{RACE}
    bridges.install()
    import jax, jax.numpy as jnp
    check(lambda value: jnp.full(1 << 20, value, "f4").block_until_ready())
    assert any(twins), "this test cannot see the race"
    bridges.install(stream_safe=True)
    step, out = jax.jit(lambda x: x + 1, donate_argnums=0), cupy.zeros(1, "f4")
    for convert in (lambda x: x, cuda.as_cuda_array, bridges.to_numba):
        x = jnp.ones(1 << 20, "f4").block_until_ready()
        read[1, 1](out, convert(x))
        cuda.synchronize()
        before = x.unsafe_buffer_pointer()
        assert step(x).unsafe_buffer_pointer() == before and x.is_deleted() and out[0] == 1
    x = jnp.arange(12.0).reshape(3, 4)
    assert bridges.to_numba(x).__cuda_array_interface__["data"][1]
    assert bridges.to_numba(x)[1:, ::2].copy_to_host().tolist() == [[4, 6], [8, 10]]
    assert bridges.to_torch(x).tolist() == bridges.to_cupy(x).tolist() == x.tolist()
    """)


@pytest.mark.alone
@pytest.mark.parametrize("convert", ["bare", "as_cuda_array", "to_numba"])
def test_four_streams_overlap_on_a_live_tensor_which_is_freed_afterwards(cuda, torch, convert):
    @cuda.jit
    def touch(values):
        values[0] = 1

    bridges.install()
    convert = WAYS.get(convert, lambda _, x: bridges.to_numba(x))
    tensor, gate = (
        torch.zeros(2 * GIB, dtype=torch.uint8, device="cuda"),
        cuda.mapped_array(1, "i4"),
    )
    loose = [cupy.cuda.Stream(non_blocking=True) for _ in range(4)]
    streams = [cuda.external_stream(stream.ptr) for stream in loose]
    touch[1, 1, streams[0]](convert(cuda, tensor))
    delay(loose[0], 1)
    cuda.synchronize()
    gate[0] = 0
    delay(loose[0], 5_000_000_000, gate.gpu_data.device_pointer_value)
    for stream in streams * 3:
        touch[1, 1, stream](convert(cuda, tensor))
    for stream in loose[1:]:
        stream.synchronize()
    assert not loose[0].done, "the other streams had to wait for the first"
    gate[0] = 1
    cuda.synchronize()
    gc.collect()  # Compiling leaves its arguments in a cycle.
    before = torch.cuda.memory_reserved()
    del tensor
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before - 2 * GIB


@pytest.mark.parametrize("way", WAYS)
def test_tensors_on_one_stream_are_reused_at_once(cuda, torch, way):
    @cuda.jit
    def touch(values):
        values[0] = 1

    bridges.install()
    touch[1, 1](WAYS[way](cuda, torch.empty(8, device="cuda")))
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        numbas, addresses = cuda.external_stream(stream.cuda_stream), set()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            for _ in range(8):
                tensor = torch.empty(16 * MIB, device="cuda")
                touch[1, 1, numbas](WAYS[way](cuda, tensor))
                addresses.add(tensor.data_ptr())
                del tensor
        assert len(addresses) == 1


def test_a_tensor_whose_values_are_not_its_bytes_is_refused(cuda, torch):
    bridges.install()
    launch, plain = cuda.jit(lambda values: None)[1, 1], torch.tensor([1 + 2j], device="cuda")
    launch(plain)
    for convert in (bridges.to_cupy, bridges.to_numba, cuda.as_cuda_array, launch):
        with pytest.raises(ValueError, match=r"resolve_conj\(\)"):
            convert(plain.conj())
        with pytest.raises(ValueError, match=r"resolve_neg\(\)"):
            convert(plain.conj().imag)
    assert bridges.to_cupy(plain.conj().resolve_conj()).tolist() == [1 - 2j]
    with pytest.raises(TypeError, match="sparse"):
        bridges.to_cupy(torch.eye(2, device="cuda").to_sparse())


def test_a_tensor_is_converted_inside_a_capture(cuda, torch):
    @cuda.jit
    def double(values):
        values[0] *= 2

    bridges.install()
    tensor, stream = torch.ones(1, device="cuda"), cuda.stream()
    double[1, 1, stream](bridges.to_numba(tensor, stream=stream))
    stream.synchronize()
    with bridges.capture(stream) as graph:
        double[1, 1, stream](bridges.to_numba(tensor, stream=stream))
        double[1, 1, stream](bridges.to_numba(tensor))
    graph.launch()
    stream.synchronize()
    assert tensor.item() == 8
    graph.close()


def test_to_torch_is_ordered_keeps_its_array_and_makes_no_chain(cuda, torch):
    bridges.install(limit="64MiB")
    loose = cupy.cuda.Stream(non_blocking=True)
    array = cupy.zeros(40 * MIB, "u1")
    for value in (1, 2):  # The first pass loads the kernels, which waits for the device.
        with loose:
            delay(loose, 50_000_000)
            array.fill(value)
        assert bridges.to_torch(array, stream=loose)[:1].clone().item() == value
    for _ in range(300):
        array = bridges.to_torch(bridges.to_numba(array))
    assert bridges.snapshot().live_bytes == 40 * MIB and array[-1].item() == 2
    del array
    assert bridges.snapshot().live_bytes == 0
    with pytest.raises(TypeError, match="no dtype"):
        bridges.to_torch(cuda.device_array(2, "M8[s]"))


def test_a_pinned_tensor_dropped_under_a_kernel_or_a_copy_keeps_its_values(cuda, torch):
    @cuda.jit
    def read(out, values):
        out[0] = values[0]

    loose = cupy.cuda.Stream(non_blocking=True)
    stream = cuda.external_stream(loose.ptr)
    ways = [lambda tensor: out.copy_to_device(tensor.numpy(), stream)]
    if not MLIR:  # That refuses the tensor.
        try:
            read[1, 1, stream](cuda.device_array(1, "f4"), torch.ones(1, pin_memory=True))
            ways.append(lambda tensor: read[1, 1, stream](out, tensor))
        except AssertionError as error:  # So does PyTorch 2.16, without us too.
            assert "stream should be None on cpu" in str(error)
    loose.synchronize()
    bridges.install()
    out = cuda.device_array(1 << 16, "f4")
    for value, use in enumerate(ways * 3):
        tensor = torch.full((1 << 16,), float(value), pin_memory=True)
        delay(loose, 30_000_000)
        use(tensor)
        del tensor
        others = [torch.full((1 << 16,), -1.0, pin_memory=True) for _ in range(4)]
        loose.synchronize()
        assert out[0] == value and others


@pytest.mark.mlir
def test_a_kernel_of_numba_cuda_mlir_waits_for_pytorchs_stream():
    script("""
        import bridges, cupy, torch
        from numba_cuda_mlir import cuda
        bridges.install()

        @cuda.jit
        def read(out, values):
            out[0] = values[0]

        out, loose = cuda.device_array(1, "f4"), cupy.cuda.Stream(non_blocking=True)
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(1, device="cuda")
            for value in (1, 2, 3):
                torch.cuda._sleep(50_000_000)
                read[1, 1, cuda.external_stream(loose.ptr)](out, x.fill_(value))
                loose.synchronize()
                assert out[0] == value
    """)


def test_a_python_stream_callback_can_run_while_memory_goes_back():
    script("""
        import faulthandler, threading, bridges, cupy
        from tests.races import delay
        from tests.support import MIB, POOLS, allocate
        faulthandler.dump_traceback_later(60, exit=True)
        stream = cupy.cuda.Stream(non_blocking=True)
        for name in POOLS:
            bridges.install(name)
            allocate("numba", 64 * MIB)
            delay(stream, 50_000_000)
            stream.launch_host_func(threading.Event.set, ran := threading.Event())
            bridges.trim()
            assert ran.wait(10) and bridges.snapshot().reserved_bytes == 0
    """)
