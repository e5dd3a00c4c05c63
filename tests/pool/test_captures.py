"""Other libraries' captures go unharmed, and concern only their own streams, threads and device."""

import contextlib
import gc

import cupy
import pytest

import bridges
from tests.pool.test_holding import is_reused_early
from tests.pool.test_streams import in_a_thread, loose
from tests.support import KIB, MIB, address, allocate, idle_kernel, launch, numba_cuda, peek

pytestmark = pytest.mark.fake
MODES = {"global": 0, "thread-local": 1, "relaxed": 2}


@contextlib.contextmanager
def bare_capture(fake, handle, mode=MODES["relaxed"]):
    """One that nobody tells us of. Its end raises if it was broken."""
    graphs = []
    fake.cuStreamBeginCapture(handle, mode)
    yield graphs
    graphs.append(fake.cuStreamEndCapture(handle))


def churn(libraries=("numba", "cupy")):
    for nbytes in (KIB, MIB, 32 * MIB) * 50:
        for library in libraries:
            address(allocate(library, nbytes))


def held():
    bridges.trim()
    return bridges.snapshot().held_bytes


@pytest.mark.parametrize("where", ["this thread", "another"])
@pytest.mark.parametrize("non_blocking", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_no_allocation_free_or_trim_breaks_an_unseen_capture(pool, fake, mode, non_blocking, where):
    bridges.install(hold_limit="16MiB")
    earlier = [allocate(library, MIB) for library in ("numba", "cupy")]
    launch(fake, earlier[0])

    def work():
        earlier.clear()
        churn()
        with loose():
            churn(["cupy"])
        bridges.trim()

    with bare_capture(fake, fake.new_stream(non_blocking), MODES[mode]):
        in_a_thread(work) if where == "another" else work()


@pytest.mark.parametrize("mode", MODES)
def test_a_bare_capture_of_cupys_stream_is_adopted(pool, fake, mode):
    with loose() as stream:
        allocate("cupy", MIB)
        with bare_capture(fake, stream.ptr, MODES[mode]) as graphs:
            temporaries = {address(allocate("cupy", MIB)) for _ in range(20)}
        later = [allocate("cupy", MIB) for _ in range(4)]
    assert len(temporaries) == 1 and not temporaries & {*map(address, later)} and held() == MIB
    fake.cuGraphDestroy(graphs[0])
    assert held() == 0


def test_after_such_a_capture_its_stream_is_followed_again(fake):
    bridges.install("cupy")
    array = allocate("cupy", MIB)
    with loose() as stream:
        with bare_capture(fake, stream.ptr) as graphs:
            allocate("cupy", KIB)
        ptr = fake.run(address(array), MIB, stream.ptr).ptr
    del array
    assert address(allocate("cupy", MIB)) != ptr
    fake.cuGraphDestroy(graphs[0])


@pytest.mark.parametrize("library", ["numba", "cupy", "rmm", "torch"])
def test_a_bare_capture_keeps_a_kernels_argument_that_is_dropped_in_it(fake, cuda, library):
    bridges.install()
    kernel, handle = cuda.jit(lambda values: None), fake.new_stream(non_blocking=True)
    arrays = [allocate(library, MIB)]
    kernel[1, 1, cuda.external_stream(handle)](arrays[0])
    fake.finish()
    gc.collect()
    ptr = peek(arrays[0])
    with bare_capture(fake, handle, MODES["global"]) as graphs:
        kernel[1, 1, cuda.external_stream(handle)](arrays.pop())
    bridges.trim()
    assert peek(allocate(library, MIB)) != ptr
    fake.cuGraphDestroy(graphs[0])


@pytest.mark.parametrize("owner", ["cupy", "torch", "bridges"])
@pytest.mark.parametrize("device", [0, 1])
def test_a_loader_is_untouched_by_another_threads_capture(fake, owner, device):
    import torch

    def load():
        fake.select(device)
        with loose():
            return {address(allocate("cupy", 4 * MIB)) for _ in range(200)}

    bridges.install()
    with contextlib.ExitStack() as stack:
        if owner == "cupy":
            stream = stack.enter_context(loose())
            stream.begin_capture()
            stack.callback(lambda: graphs.append(stream.end_capture()))
        graphs = [torch.cuda.CUDAGraph()]
        if owner != "cupy":
            begin = bridges.capture() if owner == "bridges" else torch.cuda.graph(graphs[0])
            graphs.append(stack.enter_context(begin))
        assert len(in_a_thread(load)) <= 3
    bridges.trim()
    assert bridges.snapshot(device).held_bytes == 0


@pytest.mark.parametrize("kind", ["CUDAGraph", "accelerator.Graph"])
def test_a_graph_keeps_what_its_thread_allocates_or_frees_in_the_capture(kind):
    import torch

    bridges.install()
    freed, untouched = allocate("cupy", MIB), allocate("cupy", 8 * MIB)
    graph = torch.cuda.CUDAGraph() if kind == "CUDAGraph" else torch.accelerator.Graph()
    with torch.cuda.graph(graph):
        made = allocate("cupy", 2 * MIB)
        del freed
        assert bridges.snapshot().source != "torch"
    del made, untouched
    assert held() == 3 * MIB and bridges.snapshot().source == "torch"
    del graph
    assert held() == 0


def test_work_on_cupys_stream_from_before_its_capture_is_still_waited_for(fake):
    bridges.install("cupy")
    arrays = [allocate("cupy", KIB)]
    with loose() as stream:
        ptr = fake.run(address(arrays[0]), KIB, stream.ptr).ptr
        stream.begin_capture()
        seen = in_a_thread(
            lambda: arrays.clear() or {peek(allocate("cupy", KIB)) for _ in range(99)}
        )
        stream.end_capture()
    assert ptr not in seen


@pytest.mark.parametrize("fork", [None, "cupy", "numba"])
def test_a_temporary_that_a_forked_capture_used_is_not_reused_in_it(fake, cuda, fork):
    bridges.install("cupy")
    kernel, main, side = cuda.jit(lambda values: None), loose(), loose()
    kernel[1, 1](allocate("cupy", MIB))
    with main:
        main.begin_capture()
        ptr = address(temporary := allocate("cupy", MIB))
        if fork == "numba":
            kernel[1, 1, cuda.external_stream(side.ptr)](temporary)
        elif fork:
            fake.link(main.ptr, side.ptr)
            with side:
                fake.run(ptr, MIB, side.ptr)
        del temporary
        assert (address(allocate("cupy", MIB)) != ptr) == bool(fork)
        main.end_capture()


def test_our_graph_keeps_what_it_may_touch_and_the_error_names_it(fake):
    bridges.install("cupy", limit="256MiB")
    numbas, cupys = allocate("numba", 100 * MIB), allocate("cupy", 140 * MIB)
    with bridges.capture() as graph:
        pass
    del numbas, cupys
    assert held() == 140 * MIB
    with pytest.raises(MemoryError, match=r"graph from .*test_captures.py:\d+\n(.*\n)*  Close"):
        allocate("cupy", 140 * MIB)
    graph.close()
    assert allocate("cupy", 140 * MIB).size


@pytest.mark.parametrize("fast", [True, False])
def test_a_kernel_with_no_stream_is_an_error_in_pytorchs_capture(fake, fast):
    import torch

    bridges.install(fast_launch=fast)
    tensor = allocate("torch", 8)
    for _ in range(2):
        launch(fake, tensor)
    launched = len(fake.work)
    with pytest.raises(Exception, match="90[16]"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        launch(fake, tensor)
    assert len(fake.work) == launched


def test_pytorch_is_not_told_of_a_stream_for_a_tensor_of_reduce_overhead(fake, monkeypatch):
    import sys

    import torch

    bridges.install()
    monkeypatch.setitem(sys.modules, "torch._inductor.cudagraph_trees", object())
    plain = allocate("torch", 8)
    launch(fake, plain, fake.new_stream(non_blocking=True))
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        output = allocate("torch", 8)
    ptr = launch(fake, output, fake.new_stream(non_blocking=True)).ptr
    assert plain.untyped_storage().streams and not output.untyped_storage().streams
    del output
    assert ptr not in torch._C.blocks, "we kept it alive"


def test_a_captured_loop_reuses_its_temporary_while_a_loader_changes_streams():
    def load():
        with side:
            pass

    bridges.install("cupy")
    side, seen = loose(), set()
    with loose() as stream:
        stream.begin_capture()
        for _ in range(10):
            array = allocate("cupy", MIB)
            seen.add(address(array))
            in_a_thread(load)
            del array
        stream.end_capture()
    assert len(seen) == 1


@pytest.mark.parametrize("leaves_the_stream", [False, True])
def test_the_output_of_a_bare_capture_waits_for_later_work_on_its_stream(fake, leaves_the_stream):
    bridges.install("cupy")
    with loose() as stream:
        with bare_capture(fake, stream.ptr) as graphs:
            output = allocate("cupy", MIB)
        ptr = fake.run(address(output), MIB, stream.ptr).ptr
        fake.cuGraphDestroy(graphs[0])
        del output
        with cupy.cuda.Stream.null if leaves_the_stream else contextlib.nullcontext():
            allocate("numba", 8 * MIB)
            assert not is_reused_early(fake, ptr, MIB, "numba")


def test_an_array_that_many_graphs_have_used_forgets_those_that_are_gone(fake):
    bridges.install("cupy")
    weights, stream = allocate("numba", KIB), loose()
    launch(fake, weights)
    kernel = idle_kernel()[1, 1, numba_cuda().external_stream(stream.ptr)]
    for _ in range(100):
        stream.begin_capture()
        kernel(weights)
        stream.end_capture()
    assert len(weights.gpu_data.block._region.keepers) < 20
