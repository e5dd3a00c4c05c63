"""Real clusters, on loopback."""

import dask.array
import numpy as np
import pytest
from distributed import Client, LocalCluster

import bridges
import bridges.dask
from tests.support import ACTIVATE, FAKE, MIB, allocate, script

pytestmark = pytest.mark.filterwarnings("ignore")
PRELOAD = f"{ACTIVATE}; tests.fake.add_packages()"
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
# Dask closes for good a worker that takes over 15 seconds to restart, as one may on a busy machine.
PATIENT = {"distributed.deploy.lost-worker-timeout": "10 minutes"}


@pytest.fixture
def client():
    with (
        dask.config.set(PATIENT),
        LocalCluster(n_workers=1, preload=[PRELOAD] * FAKE, **LOOPBACK) as cluster,
        Client(cluster) as client,
    ):
        yield client


def pools_of(client):
    return [(now.pool, now.limit_bytes) for now in bridges.dask.snapshots(client).values()]


def test_present_new_and_restarted_workers_get_the_pool(client):
    assert pools_of(client) == [(None, None)]
    bridges.dask.install(client, "Driver", limit="256 MiB")
    bridges.dask.install(client, libraries="numba, cupy")  # what is left out keeps its value
    client.cluster.scale(2)
    client.wait_for_workers(2)
    assert pools_of(client) == [("driver", 256 * MIB)] * 2
    client.restart()
    assert pools_of(client) == [("driver", 256 * MIB)] * 2
    table = str(bridges.dask.snapshots(client))
    assert table.count("| driver") == 2 and "512.0 MiB" in table.splitlines()[5]


@pytest.mark.parametrize("name", ["torch", "auto"])
def test_workers_share_with_pytorch(client, name):
    def take_turns():
        for library in ("torch", "cupy", "numba", "torch"):
            allocate(library, 256 * MIB)

    bridges.dask.install(client, name)
    client.submit(take_turns).result()
    (now,) = bridges.dask.snapshots(client).values()
    assert now.source == "torch" and now.libraries["torch"].shared
    assert now.peak_bytes == 256 * MIB
    client.run(lambda dask_worker: setattr(dask_worker, "kept", allocate("torch", 64 * MIB)))
    assert "PyTorch's tensors 64.0 MiB" in str(bridges.dask.snapshots(client))


def test_an_out_of_memory_error_reaches_the_client_whole(client):
    import cupy

    bridges.dask.install(client, "cupy", limit="256MiB")
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="whole limit") as caught:
        client.submit(allocate, "cupy", 300 * MIB).result()
    error = caught.value
    assert isinstance(error, bridges.OutOfMemoryError)
    assert (error.nbytes, error.limit_bytes, error.cause) == (300 * MIB, 256 * MIB, "limit")


def test_a_failure_leaves_later_workers_as_they_were(client):
    for arguments in (
        {"pool": "cuppy"},
        {"limit": "8"},
        {"limits": 1},
        {"pool": bridges.DirectPool()},
    ):
        with pytest.raises((TypeError, ValueError)):
            bridges.dask.install(client, **arguments)
    with pytest.raises(bridges.BridgesError, match=r"(?i)torch"):
        bridges.dask.install(client, "direct", libraries=["torch"])
    client.restart()
    assert pools_of(client) == [(None, None)]


def square(block):
    global cuda  # where the simulator looks for it
    from numba import cuda  # also under --mlir, which has no simulator

    def kernel(out, values):
        out[cuda.grid(1)] = values[cuda.grid(1)] ** 2

    out = bridges.device_array(block.shape, block.dtype)
    cuda.jit(kernel)[block.size // 8, 8](out, cuda.to_device(block))
    return out.copy_to_host()


def test_a_dask_array_job_calls_a_numba_kernel():
    env = {"NUMBA_ENABLE_CUDASIM": str(int(FAKE))}  # the fake driver runs no kernels
    with LocalCluster(n_workers=2, env=env, **LOOPBACK) as cluster, Client(cluster) as client:
        bridges.dask.install(client, "driver")
        squares = dask.array.arange(64.0, chunks=16).map_blocks(square, meta=np.empty(0))
        assert (squares.compute() == np.arange(64.0) ** 2).all()
        assert FAKE or any(now.peak_bytes for now in bridges.dask.snapshots(client).values())


@pytest.mark.gpu
@pytest.mark.cudf
def test_dask_cudas_pool_is_adopted_and_it_still_spills():
    script(f"""
        import os
        os.dup2(1, 2)  # The cluster logs to stderr.
        import cupy, dask.array, bridges.dask
        from dask_cuda import LocalCUDACluster
        from distributed import Client

        def add_one(block):
            from bridges._cli.bench.kernels import add_one
            out = bridges.device_array(block.shape, block.dtype)
            add_one[block.size // 256, 256](out, bridges.to_numba(block))
            return bridges.to_cupy(out)

        def spilled(dask_worker):
            return len(dask_worker.data.host_buffer)

        dask.config.set({PATIENT})
        options = dict(rmm_pool_size="1GiB", device_memory_limit="128MiB", dashboard_address=None)
        with LocalCUDACluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
            bridges.dask.install(client)
            for _ in range(2):
                ones = dask.array.ones(64 << 20, chunks=4 << 20).map_blocks(cupy.asarray)
                twos = ones.map_blocks(add_one, meta=cupy.empty(0)).persist()
                assert float(twos.sum().compute()) == 128 << 20
                assert all(client.run(spilled).values())
                (now,) = bridges.dask.snapshots(client).values()
                assert (now.pool, now.reserved_bytes) == ("rmm", 1 << 30), now
                assert 0 < now.live_bytes <= 192 << 20 and now.libraries["numba"].shared, now
                client.restart()
    """)
