"""numba-cuda-mlir's launches: their stream, their waits, and the short way."""

import pytest

from tests.support import script

pytestmark = pytest.mark.mlir
PRELUDE = """
        import bridges, cupy, numpy as np
        from numba_cuda_mlir import cuda, descriptor
        from tests.support import allocate, peek
        bridges.install()

        @cuda.jit
        def scale(out, values, factor):
            out[cuda.grid(1)] = values[cuda.grid(1)] * factor

        slow, long_way = [], descriptor._ArgMarshaller._call_impl
        descriptor._ArgMarshaller._call_impl = lambda *args: slow.append(1) or long_way(*args)
"""


@pytest.mark.fake
def test_the_short_way_passes_what_the_library_would():
    script(f"""{PRELUDE}
        import numba.cuda as old
        whole = cupy.ndarray((4, 6), "f4")
        unaligned = cupy.ndarray(4, "f4", whole.data + 1)
        arrays = [whole, whole.T, whole[1:, ::2], whole[0], whole[:0], whole[1, 1, ...], whole[:1]]
        arrays += [cuda.device_array(4), old.device_array(4), bridges.to_numba(whole), unaligned]
        for array in arrays:
            for factor in (2, 2.0, np.float64(2), np.float32(2), np.bool_(1), 1j):
                launches = []
                for is_fast in (False, True, True):
                    bridges.install(fast_launch=is_fast)
                    slow.clear()
                    scale[1, 1](array, array, factor)
                    launches.append(fake.last_mlir_launch)
                assert launches == [launches[0]] * 3, launches
                assert bool(slow) == (array is unaligned), (array, factor)
        scale.recompile()
        scale[1, 1](whole, whole, 2)
        assert slow
    """)


@pytest.mark.fake
def test_the_launch_waits_for_cupys_stream_and_the_host_does_not():
    script(f"""{PRELUDE}
        array, stream = allocate("cupy", 8), fake.new_stream(non_blocking=True)
        with cupy.cuda.Stream(non_blocking=True) as producer:
            for _ in range(2):
                written = fake.run(peek(array), 8, producer.ptr)
                scale[1, 1, cuda.external_stream(stream)](array, array, 1)
                assert written in fake.on_stream(stream)
        assert len(slow) == 1 and not fake.host_waits
    """)


@pytest.mark.fake
def test_it_waits_for_pytorchs_stream_too():
    script(f"""{PRELUDE}
        import tests.fake; tests.fake.add_packages()
        import torch
        stream = fake.new_stream(non_blocking=True)
        with torch.cuda.stream(producer := torch.cuda.Stream()):
            tensor = allocate("torch", 8)
            for _ in range(2):
                written = fake.run(peek(tensor), 8, producer.cuda_stream)
                scale[1, 1, cuda.external_stream(stream)](tensor, tensor, 1)
                assert written in fake.on_stream(stream)
    """)


@pytest.mark.fake
def test_with_no_stream_named_an_argument_is_held_for_cupys_current_one():
    script(f"""{PRELUDE}
        with cupy.cuda.Stream(non_blocking=True) as stream:
            for _ in range(2):
                out = cuda.device_array(4096, "u1")
                scale[1, 1](out, allocate("cupy", 8), 1)
                work, ptr = fake.work[-1], peek(out)
                assert work in fake.on_stream(stream.ptr)
                del out
                assert ptr not in {{peek(cuda.device_array(4096, "u1")) for _ in range(300)}}
    """)


@pytest.mark.gpu
def test_values_are_right_on_every_kind_of_stream():
    script(f"""{PRELUDE}
        import torch
        from tests.races import delay
        values, out, other = cupy.zeros(32, "f4"), cupy.zeros(32, "f4"), cuda.stream()
        values.fill(1)  # Loading that kernel waits for the device.
        with cupy.cuda.Stream(non_blocking=True) as current:
            for number, stream in enumerate([None, None, other, other]):
                delay(current, 200_000_000)
                values.fill(number)
                scale[1, 32, stream](out, values, 2.0)
                assert number == 0 or not current.done, "the host has waited"
                other.synchronize() if stream else current.synchronize()
                assert out.get().tolist() == [2 * number] * 32
        assert len(slow) == 1
        tensor, graph = torch.ones(32, device="cuda"), torch.cuda.CUDAGraph()
        scale[1, 32](tensor, tensor, 3.0)
        with torch.cuda.graph(graph):
            scale[1, 32](tensor, tensor, 3.0)
        graph.replay()
        assert tensor.tolist() == [9] * 32
    """)


@pytest.mark.gpu
@pytest.mark.parametrize("is_fast", [True, False])
def test_a_capture_takes_its_launches_also_beside_numba_cuda(is_fast):
    script(f"""
        import numba.cuda
        {PRELUDE}
        bridges.install(fast_launch={is_fast})
        def step(x, stream):
            out = bridges.device_array(32, "f4", stream=stream)
            scale[1, 32, stream](out, x * 2, 3.0)
            return bridges.to_cupy(out, stream=stream)
        x = cupy.ones(32, "f4")
        step(x, numba.cuda.stream())
        with bridges.capture() as graph:
            y = step(x, graph.stream)
        x.fill(5)
        graph.launch()
        assert y.get().tolist() == [30] * 32
    """)
