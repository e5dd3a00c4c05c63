"""While the pool draws on PyTorch's allocator, all of PyTorch goes on working."""

import pytest

from tests.support import MLIR, run, script

pytestmark = pytest.mark.gpu

START = """
    import bridges
    bridges.install({name!r}, hold_limit="8MiB")
    import cupy, numpy as np, torch
    from numba import cuda
    from bridges._arrays.cupy_streams import as_cupy_stream

    def churn():
        for nbytes in (100, 1 << 20, 16 << 20):
            cupy.empty(nbytes, "u1"), cuda.device_array(nbytes, "u1")

    torch.ones(1, device="cuda")
    assert bridges.snapshot().source == "torch"
"""


@pytest.fixture(params=["auto", "torch"])
def after_start(request):
    return lambda code, **env: script(START.format(name=request.param) + code, **env)


def test_a_custom_op_of_cupy_and_numba_trains_under_reduce_overhead(after_start):
    after_start(
        """
    @cuda.jit
    def multiply(out, a, b):
        index = cuda.grid(1)
        if index < out.size:
            out[index] = a[index] * b[index]

    def twice_times(x, y):
        out, handle = torch.empty_like(x), torch.cuda.current_stream().cuda_stream
        stream = cuda.external_stream(handle)
        with as_cupy_stream(stream):
            doubled = bridges.to_cupy(x.detach(), stream=stream) * 2
            product = cuda.device_array(x.numel(), np.float32)
            multiply[4, 256, stream](product, doubled, y.detach())
            multiply[4, 256, stream](out, x.detach(), cuda.as_cuda_array(y.detach()))
            bridges.to_cupy(out, stream=stream)[:] = bridges.to_cupy(product, stream=stream)
        return out

    @torch.library.custom_op("tests::twice_times", mutates_args=())
    def op(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return twice_times(x, y)

    op.register_fake(lambda x, y: torch.empty_like(x))
    op.register_autograd(
        lambda ctx, grad: tuple(op(grad.contiguous(), t) for t in reversed(ctx.saved_tensors)),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )

    @torch.compile(mode="reduce-overhead", fullgraph=True)
    def loss(x):
        return (op(x + 1, x * 3) ** 2).sum()

    for step in range(6):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.rand(1000, device="cuda", requires_grad=True)
        result = loss(x)
        multiply[1, 1](cupy.empty(1, "f4"), result.detach()[None], x.detach())
        result.backward()
        plain = x.detach().requires_grad_()
        ((2 * (plain + 1) * plain * 3) ** 2).sum().backward()
        assert torch.allclose(x.grad, plain.grad, rtol=1e-4), step
        x.grad = result = None
        others = [cupy.full(1000, 7, "f4") for _ in range(300)]
        churn()
    assert all((array == 7).all() for array in others)
    from torch._inductor.cudagraph_trees import get_manager
    assert any(get_manager(0, False).get_roots()), "no graph was recorded"
    """,
        TORCHINDUCTOR_COMPILE_THREADS="1",
        # numba-cuda-mlir would wait on the host for a bare CuPy array, which no capture allows.
        NUMBA_CUDA_ARRAY_INTERFACE_SYNC="0" if MLIR else "1",
        PYTHONWARNINGS="ignore",
    )


def test_graphs_snapshots_record_stream_and_autograds_threads(after_start):
    after_start("""
    x, graph = torch.ones(1000, device="cuda"), torch.cuda.CUDAGraph()
    cupy.ones(1000, "f4") * 2
    with torch.cuda.graph(graph):
        y = x * 2
        churn()
        with as_cupy_stream(torch.cuda.current_stream()):
            bridges.to_cupy(y, stream=torch.cuda.current_stream())[:] += cupy.ones(1000, "f4") * 2
    later = [cupy.full(1000, 7, "f4") for _ in range(300)]
    x.fill_(5)
    graph.replay()
    assert y.tolist() == [12] * 1000 and all((array == 7).all() for array in later)

    torch.cuda.memory._record_memory_history()
    churn()
    assert torch.cuda.memory._snapshot()["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)

    side = torch.cuda.Stream()
    for _ in range(2):  # The first pass loads the kernels.
        tensor = torch.ones(4 << 20, device="cuda")
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(50_000_000)
            copy = tensor + 0
        tensor.record_stream(side)
        del tensor
        others = [cupy.zeros(4 << 20, "f4") for _ in range(4)]
        torch.cuda.synchronize()
        assert copy.min() == 1

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.as_tensor(bridges.to_cupy(x.detach()) ** 2, device="cuda")

        @staticmethod
        def backward(ctx, grad):
            churn()
            slope = 2 * bridges.to_cupy(ctx.saved_tensors[0].detach())
            return grad * torch.as_tensor(slope, device="cuda")

    x = torch.arange(4.0, device="cuda", requires_grad=True)
    Square.apply(x).sum().backward()
    assert x.grad.tolist() == [0, 2, 4, 6]
    """)


def test_a_data_loader_with_forked_workers(after_start):
    after_start(
        """
    kept = cupy.full(1000, 3.0)
    data = torch.utils.data.TensorDataset(torch.arange(64.0))
    total = 0
    for (batch,) in torch.utils.data.DataLoader(data, 8, num_workers=2, pin_memory=True):
        total += float(bridges.to_cupy(batch.cuda(non_blocking=True)).sum())
        churn()
    assert total == 2016 and kept.sum() == 3000
    """,
        PYTHONWARNINGS="ignore",
    )


def test_a_tensor_is_shared_with_another_process(tmp_path):
    (tmp_path / "job.py").write_text(
        "import bridges, cupy, torch, torch.multiprocessing as processes\n"
        "def double(tensor):\n"
        "    tensor *= 2\n"
        "    torch.cuda.synchronize()\n"
        "if __name__ == '__main__':\n"
        "    bridges.install()\n"
        "    tensor = torch.ones(1000, device='cuda')\n"
        "    beside = cupy.ones(1000)\n"
        "    child = processes.get_context('spawn').Process(target=double, args=[tensor])\n"
        "    child.start()\n"
        "    cupy.empty(1 << 20)\n"
        "    child.join()\n"
        "    print(bridges.snapshot().source, int(tensor.sum()), int(beside.sum()))\n"
    )
    done = run(tmp_path / "job.py")
    assert done.stdout == "torch 2000 1000\n", done.stderr
