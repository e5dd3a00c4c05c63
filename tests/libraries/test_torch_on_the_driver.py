"""PyTorch joins the driver's pool natively, and beside a named pool keeps a cache that we empty."""

import pytest

from tests.support import script

NAME = "PYTORCH_CUDA_ALLOC_CONF"


@pytest.mark.parametrize(
    ("pool", "theirs", "expected"),
    [
        ("driver", None, "backend:cudaMallocAsync"),
        (
            "driver",
            "pinned_num_register_threads:2",
            "pinned_num_register_threads:2,backend:cudaMallocAsync",
        ),
        ("driver", "backend:native", "backend:native"),
        ("driver", "expandable_segments:True", "expandable_segments:True"),
        ("cupy", None, None),
    ],
)
def test_the_backend_is_asked_for_unless_the_user_chose_one(pool, theirs, expected):
    script(
        f"""
        import os, wrapt, bridges
        bridges.install({pool!r})
        assert os.environ.get({NAME!r}) == {theirs!r}, "a child process would inherit it"
        seen = []
        look = lambda _: seen.append(os.environ.get({NAME!r}))
        wrapt.register_post_import_hook(look, "torch._C")
        import torch
        assert seen == [{expected!r}] and os.environ.get({NAME!r}) == {theirs!r}, seen
        assert bridges.snapshot().libraries["torch"].shared == ("Async" in str(seen))
        """,
        **({NAME: theirs} if theirs else {}),
    )


def test_a_setting_made_after_install_wins_and_so_does_naming_torch():
    script(f"""
        import os, bridges
        bridges.install("driver")
        os.environ.setdefault({NAME!r}, "backend:native")
        import torch
        assert torch.cuda.get_allocator_backend() == "native"
    """)
    script("""
        import bridges
        bridges.install("driver", libraries=["torch"])
        assert bridges.snapshot().libraries["torch"].shared
    """)


@pytest.mark.gpu
@pytest.mark.alone  # cudnn.benchmark tries to allocate all that is free
def test_on_the_drivers_pool_pytorch_shares_and_keeps_its_features():
    script(f"""
        import os, bridges
        bridges.install("driver")
        import torch, cupy
        from tests.races import delay
        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
        assert {NAME!r} not in os.environ
        tensor = torch.ones(1 << 28, device="cuda")
        now = bridges.snapshot()
        assert now.libraries["torch"].shared and now.live_bytes == now.native_bytes == 1 << 30
        assert torch.cuda.memory_allocated() >= 1 << 30
        del tensor
        array = cupy.ones(1 << 28, "f4")
        assert bridges.snapshot().reserved_bytes < 3 << 29

        side = torch.cuda.Stream()
        for _ in range(2):  # record_stream; the first pass loads the kernels
            tensor = torch.ones(1 << 20, device="cuda")
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(100_000_000)
                copy = tensor + 0
            tensor.record_stream(side)
            del tensor
            others = [torch.zeros(1 << 20, device="cuda") for _ in range(4)]
            torch.cuda.synchronize()
            assert copy.min() == 1

        torch.backends.cudnn.benchmark = True
        image = torch.ones(1, 3, 16, 16, device="cuda")
        assert torch.nn.functional.conv2d(image, torch.ones(1, 3, 3, 3, device="cuda")).min() == 27
    """)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["driver", "cupy"])
def test_a_pytorch_capture_needs_no_defer_cleanup(name):
    script(f"""
        import bridges
        bridges.install({name!r}, hold_limit="1MiB")
        import torch, cupy
        x, unrelated = torch.ones(1000, device="cuda"), [cupy.empty(1 << 20) for _ in range(3)]
        graph, y = torch.cuda.CUDAGraph(), torch.empty_like(x)
        with torch.cuda.graph(graph):
            y.copy_(x * 2)
            unrelated.clear()
            grown = cupy.empty(1 << 24)
            y += 1
        x.fill_(5)
        graph.replay()
        assert y.tolist() == [11] * 1000
    """)


@pytest.mark.gpu
def test_imported_too_early_it_keeps_its_cache_and_tensors_convert():
    script("""
        import torch, pytest, bridges
        from numba import cuda
        bridges.install("driver")
        record = bridges.snapshot().libraries["torch"]
        assert not record.shared and "own cache" in record.reason
        with pytest.raises(RuntimeError, match="before importing torch"):
            bridges.install(libraries=["numba", "PyTorch"])
        tensor = torch.arange(12.0, device="cuda").reshape(3, 4)
        assert bridges.to_cupy(tensor.T).tolist() == tensor.T.tolist()
        assert bridges.to_numba(tensor).copy_to_host().tolist() == tensor.tolist()
        assert bridges.to_numba(tensor[1, 1]).shape == () and bridges.to_numba(tensor[:0]).size == 0
        back = torch.as_tensor(bridges.to_numba(tensor), device="cuda")
        assert back.data_ptr() == tensor.data_ptr()
        with pytest.raises(TypeError, match="not a GPU array"):
            bridges.to_numba(torch.ones(3))
        assert ("tensor", 48, "torch") in [(h.name, h.nbytes, h.library) for h in bridges.holders()]
    """)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize(
    ("name", "stages"), [("driver", "torch cupy numba torch"), ("cupy", "torch numba")]
)
def test_stages_of_60_percent_of_the_card_finish(name, stages):
    script(f"""
        import bridges
        bridges.install({name!r})
        from tests.support import allocate, fill
        nbytes = int(bridges.snapshot().card_total_bytes * 0.6)
        for library in {stages.split()} * 2 if {name == "driver"} else {stages.split()}:
            array = allocate(library, nbytes)
            fill(array, 1, nbytes)
            del array
    """)
