"""`capture()`, `GraphPool`, and captures begun through cuda.core."""

import threading

import cupy
import numpy as np
import pytest

import bridges
from bridges.graphs import GraphPool
from tests.support import MIB, MLIR, address, allocate

N = 1 << 18


@pytest.fixture
def add_one(cuda):
    @cuda.jit
    def kernel(out, values):
        out[cuda.grid(1)] = values[cuda.grid(1)] + 1

    def step(x, stream):
        out = bridges.device_array(N, np.float32, stream=stream)
        kernel[N // 256, 256, stream](out, bridges.to_numba(x * 2, stream=stream))
        return bridges.to_cupy(out, stream=stream) + 1

    step(cupy.ones(N, np.float32), 0)
    return step


def test_every_block_that_the_graph_may_touch_stays_until_it_is_closed(pool, cuda):
    bridges.install(hold_limit="1MiB")
    earlier, pinned = allocate("numba", 2 * MIB), cuda.pinned_array(16 * MIB, np.uint8)
    with bridges.capture() as graph:
        outlives = allocate("cupy", 2 * MIB)
        touched = {address(earlier), address(outlives), address(allocate("helper", 2 * MIB))}
    host = pinned.ctypes.data
    del earlier, outlives, pinned
    bridges.trim()
    assert address(allocate("numba", 2 * MIB)) not in touched
    assert cuda.pinned_array(16 * MIB, np.uint8).ctypes.data != host
    assert bridges.snapshot().held_bytes == 6 * MIB
    graph.close()
    bridges.trim()
    assert bridges.snapshot().held_bytes == 0
    with pytest.raises(RuntimeError, match="closed"):
        graph.launch()


def test_collecting_the_graph_frees_its_blocks(pool):
    with bridges.capture(cupy.cuda.Stream(non_blocking=True)) as graph:
        allocate("cupy", MIB)
    del graph
    bridges.trim()
    assert bridges.snapshot().reserved_bytes == 0


def test_an_exception_ends_the_capture_cleanly(pool):
    stream = cupy.cuda.Stream()
    with pytest.raises(KeyError), bridges.capture(stream) as graph:
        allocate("numba", MIB)
        raise KeyError
    with pytest.raises(RuntimeError, match="capture failed"):
        graph.launch()
    assert cupy.cuda.get_current_stream().ptr == 0
    bridges.trim()
    assert bridges.snapshot().held_bytes == 0
    with (
        bridges.capture(stream) as again,
        pytest.raises(RuntimeError, match="still being captured"),
    ):
        again.launch()


def test_what_cannot_be_captured():
    with pytest.raises(RuntimeError, match="install"), bridges.capture():
        pass
    bridges.install("cupy")
    with pytest.raises(ValueError, match="default stream"), bridges.capture(0):
        pass
    with pytest.raises(TypeError, match="GraphPool"), bridges.capture(pool="graph"):
        pass
    with bridges.capture() as graph, pytest.raises(RuntimeError, match="already"):
        bridges.capture(graph.stream).__enter__()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["new", "non-blocking"])
@pytest.mark.parametrize("own_memory", [False, True])
def test_a_replay_is_right_and_changes_no_other_array(pool, add_one, kind, own_memory):
    bridges.install(hold_limit="4MiB")
    x, unrelated = cupy.zeros(N, np.float32), [allocate("numba", 8 * MIB) for _ in range(2)]
    cupy.cuda.Device().synchronize()
    stream = cupy.cuda.Stream(non_blocking=True) if kind == "non-blocking" else None
    with bridges.capture(stream, pool=GraphPool() if own_memory else None) as graph:
        y = add_one(x, graph.stream)
        unrelated.pop()
        thread = threading.Thread(target=unrelated.clear)
        thread.start()
        thread.join()
        allocate("numba", 100 * MIB)  # the pool must grow
        y = add_one(y, graph.stream)
    later = [cupy.full(N, 7, np.float32) for _ in range(100)]
    for value in (1, 2):
        x.fill(value)
        cupy.cuda.Device().synchronize()
        graph.launch()
        graph.stream.synchronize()
        assert (y == 4 * value + 6).all()
    assert all((array == 7).all() for array in later)


@pytest.mark.gpu
def test_blocks_stay_until_the_last_replay_has_finished(caching_pool):
    from tests.races import delay

    bridges.install(hold_limit=0)
    cupy.full(N, 1, np.float32)
    stream = cupy.cuda.Stream(non_blocking=True)
    delay(stream, 1)
    with bridges.capture() as graph:
        delay(graph.stream, 100_000_000)
        cupy.full(N, 1, np.float32)
    graph.launch(stream)
    graph.close()
    later = [cupy.full(N, 7, np.float32) for _ in range(4)]
    stream.synchronize()
    assert all((array == 7).all() for array in later)


@pytest.mark.gpu
def test_waiting_inside_a_capture_is_explained(pool, cuda):
    with pytest.raises(RuntimeError, match="nothing may wait"), bridges.capture():
        with pytest.raises(cuda.cudadrv.driver.CudaAPIError):
            cuda.synchronize()
    assert cupy.arange(3).sum() == 3


@pytest.mark.gpu
@pytest.mark.parametrize("launched", [True, False])
def test_a_graph_pool_and_its_figures(launched, capfd):
    bridges.install("cupy")
    graphs = GraphPool()
    assert graphs is GraphPool(0)
    graphs.trim()
    graphs.used_high_bytes = graphs.reserved_high_bytes = 0
    with pytest.raises(RuntimeError, match="only while its stream is capturing"):
        graphs.allocate(8)
    with bridges.capture(pool=graphs) as graph:
        for _ in range(8):
            allocate("numba", 256 * MIB)
        graphs.allocate(MIB, stream=graph.stream).release()
        outlives = graphs.allocate(64 * MIB)
    assert bridges.snapshot().peak_bytes == 0
    with pytest.raises(RuntimeError, match="frees only inside"):
        outlives.release()
    if launched:
        graph.launch()
        graph.launch()
        graph.stream.synchronize()
        assert 256 * MIB <= graphs.used_high_bytes <= graphs.reserved_high_bytes < 1024 * MIB
        assert 64 * MIB <= graphs.used_bytes <= graphs.reserved_bytes
    with pytest.raises(ValueError, match="only be reset to 0"):
        graphs.used_high_bytes = 1
    del outlives, graph
    graphs.trim()
    graphs.reserved_high_bytes = 0
    assert (graphs.reserved_bytes, graphs.reserved_high_bytes) == (0, 0)
    assert capfd.readouterr().err == ""


@pytest.mark.gpu
def test_a_graph_builder_needs_no_defer_cleanup(pool, cuda):
    from cuda.core import Device

    @cuda.jit
    def add(out, values):
        out[0] = values[0] + 1

    bridges.install(hold_limit=0)
    x, out = cuda.to_device(np.ones(N)), cuda.device_array(N)
    add[1, 1](out, x)
    cuda.synchronize()
    device = Device()
    device.set_current()
    builder = device.create_graph_builder().begin_building()
    stream = cuda.external_stream(int(builder.stream.handle)) if MLIR else builder
    temporary = cuda.device_array(N)
    add[1, 1, stream](temporary, x)
    add[1, 1, stream](out, temporary)
    del temporary
    graph = builder.end_building().complete()
    builder.close()
    later = [cuda.to_device(np.full(N, 7.0)) for _ in range(4)]
    graph.launch(device.default_stream)
    cuda.synchronize()
    assert out[0] == 3 and [array[0] for array in later] == [7] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [0, 1, 2])
def test_a_bare_capture_replays_without_touching_later_arrays(pool, mode):
    from cuda.bindings import driver

    with cupy.cuda.Stream(non_blocking=True) as stream:
        x = cupy.ones(N, np.float32)
        x * 2 + 1
        driver.cuStreamBeginCapture(stream.ptr, driver.CUstreamCaptureMode(mode))
        y = x * 2 + 1
        status, graph = driver.cuStreamEndCapture(stream.ptr)
        assert not status
        later = [cupy.full(N, 7, np.float32) for _ in range(8)]
        executable = driver.cuGraphInstantiate(graph, 0)[1]
        driver.cuGraphLaunch(executable, stream.ptr)
        assert (y == 3).all() and all((array == 7).all() for array in later)
    driver.cuGraphExecDestroy(executable), driver.cuGraphDestroy(graph)
