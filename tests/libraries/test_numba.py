"""Numba's plugin contract."""

import ctypes
import gc

import numpy as np
import pytest

import bridges
from tests.support import MIB, POOLS, address, allocate, on_device, script


@pytest.mark.parametrize("name", [name for name in POOLS if name != "torch"])
@pytest.mark.parametrize("way", ["variable", "set first", "set late"])
def test_the_other_ways_in(name, way):
    manager = f"bridges.{name}_pool.{name.capitalize()}NumbaManager"
    script(
        f"""
        import cupy, bridges
        from numba import cuda
        if {way == "set late"}:
            old = cuda.device_array(8)
        if {way != "variable"}:
            cuda.set_memory_manager({manager})
        arrays = cuda.device_array(1000, "u1"), cupy.ndarray(24, "u1")
        assert isinstance(cuda.current_context().memory_manager, {manager})
        now = bridges.snapshot()
        assert (now.pool, now.live_bytes) == ({name!r}, 1024), now
        bridges.uninstall()
        more = cuda.device_array(8)
        assert bridges.current_pool() is None
        """,
        **({"NUMBA_CUDA_MEMORY_MANAGER": f"bridges.{name}_pool"} if way == "variable" else {}),
    )


def test_another_plugin_is_not_dropped():
    script("""
        import pytest, bridges
        from numba import cuda
        class Theirs(cuda.cudadrv.driver.NumbaCUDAMemoryManager):
            pass
        cuda.set_memory_manager(Theirs)
        with pytest.raises(RuntimeError, match="Theirs.*libraries="):
            bridges.install("direct")
        assert type(cuda.current_context().memory_manager) is Theirs
    """)


def test_views_keep_the_block_alive(pool, cuda):
    pointer = cuda.current_context().memalloc(1024)
    assert isinstance(pointer, cuda.MemoryPointer) and pointer.size == 1024
    assert pointer.context == cuda.current_context()
    views = [pointer.view(16), pointer.view(16).view(16), pointer.own()]
    assert [int(view.handle) - int(pointer.handle) for view in views] == [16, 32, 0]
    del pointer
    while views:
        assert len(pool.allocations) == 1
        views.pop()
    assert not pool.allocations


def test_an_explicit_free_works_once(pool, cuda):
    pointer = cuda.current_context().memalloc(1024)
    pointer.free()
    assert not pool.allocations
    with pytest.raises(RuntimeError, match="dead memory"):
        pointer.free()


def test_a_slice_outlives_its_array(pool, cuda):
    piece = cuda.to_device(np.arange(1000))[500:]
    others = [cuda.to_device(np.zeros(1000, int)) for _ in range(100)]
    assert (piece.copy_to_host() == np.arange(500, 1000)).all()
    del others


def test_memory_info_counts_idle_bytes_as_free(pool, cuda):
    bridges.install(limit="512MiB")
    info = cuda.current_context().get_memory_info
    array = allocate("cupy", 100 * MIB)
    assert info() == (412 * MIB, bridges.snapshot().card_total_bytes)
    del array
    assert info().free == 512 * MIB


def test_memory_info_without_a_limit(pool, cuda, fake):
    free = cuda.current_context().get_memory_info().free
    arrays = [allocate("cupy", nbytes) for nbytes in (MIB, 2 * MIB, 100 * MIB)]
    del arrays[1:]
    assert cuda.current_context().get_memory_info().free == free - MIB


def test_host_and_managed_memory_still_work(pool, cuda):
    for make in (cuda.pinned_array, cuda.mapped_array, cuda.managed_array):
        host = make(100)
        host[:] = np.arange(100)
        assert np.asarray(host).sum() == 4950
    assert not pool.allocations


def test_a_pool_that_cannot_export_says_which_can(cuda):
    bridges.install("driver")
    with pytest.raises(bridges.BridgesError, match=r'driver pool.*install\("cupy"\)'):
        cuda.device_array(10).get_ipc_handle()


@pytest.mark.parametrize("name", ["cupy", "rmm", "direct"])
def test_an_ipc_handle_of_a_slice_has_its_offset(cuda, name):
    bridges.install(name)
    array = cuda.device_array(100)
    whole, piece = (part.get_ipc_handle()._ipc_handle for part in (array, array[10:]))
    assert (piece.offset - whole.offset, piece.size) == (80, 720)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cupy", "rmm", "direct"])
def test_another_process_opens_blocks_inside_a_slab(cuda, name):
    bridges.install(name, hold_limit=0)
    allocate("numba", 64 * MIB)  # leaves a slab to cut from
    arrays = [cuda.to_device(np.arange(10_000) + 1000 * index) for index in range(3)]
    handles = [part.get_ipc_handle() for part in (arrays[1], arrays[2][7:])]
    assert (
        name == "direct"
        or handles[0]._ipc_handle.offset == address(arrays[1]) - address(arrays[0]) > 0
    )
    # By hand: numba-cuda cannot pickle a handle under the newest cuda-bindings, with any manager.
    parts = [
        (ctypes.string_at(h._ipc_handle.handle.getPtr(), 64), h._ipc_handle.offset) for h in handles
    ]
    printed = script(f"""
        import ctypes, numpy as np
        from numba import cuda
        for data, offset in {parts!r}:
            raw = cuda.cudadrv.driver.binding.CUipcMemHandle()
            ctypes.memmove(raw.getPtr(), data, 64)
            handle = cuda.cudadrv.driver.IpcHandle(None, raw, 8, offset=offset)
            print(handle.open_array(cuda.current_context(), 1, np.dtype(int)).copy_to_host()[0])
            handle.close()
    """)
    assert printed.split() == ["1000", "2007"]


BOTH = """
    import numba.cuda, numba_cuda_mlir.cuda, numpy as np, bridges
    both = numba.cuda, numba_cuda_mlir.cuda
    early = [cuda.to_device(np.arange(4.0)) for cuda in both]
    bridges.install("driver")
    arrays = [cuda.to_device(np.arange(4.0))[1:] for cuda in both]
    assert [block.library for block in bridges.snapshot().blocks] == ["numba", "numba-cuda-mlir"]
    assert [array.copy_to_host()[-1] for array in early + arrays] == [3] * 4
"""


@pytest.mark.mlir
def test_both_numbas_share_the_pool():
    script(BOTH)


@pytest.mark.mlir
@pytest.mark.gpu
def test_each_numba_runs_kernels_on_the_helpers_arrays():
    script(
        BOTH
        + """
    import cupy
    for cuda in both:
        @cuda.jit
        def add(out, values):
            out[cuda.grid(1)] = values[cuda.grid(1)] + 1
        out = bridges.device_array(4)
        add[1, 4](out, bridges.to_numba(cupy.arange(4.0)))
        assert bridges.to_cupy(out).tolist() == [1, 2, 3, 4]
        assert bridges.to_cupy(cuda.to_device(np.arange(2))).tolist() == [0, 1]
    """
    )


@pytest.mark.mlir
def test_the_helpers_make_arrays_of_the_successor_when_it_is_alone():
    script("""
        import sys, bridges
        bridges.install("driver")
        from numba_cuda_mlir import cuda
        array = bridges.device_array((2, 3))
        assert type(array) is cuda.DeviceNDArray and bridges._api.loaded.loaded.arrays.fast
        assert bridges.snapshot().blocks[0].library == "numba-cuda-mlir"
        assert "numba.cuda" not in sys.modules
    """)


@pytest.mark.gpu
def test_numpy_arguments_of_a_kernel_come_from_the_pool(pool, cuda):
    @cuda.jit
    def double(values):
        values[cuda.grid(1)] *= 2

    host = np.arange(1 << 16, dtype=np.float64)
    double[256, 256](host)
    assert (host == 2 * np.arange(1 << 16)).all()
    gc.collect()  # numba-cuda-mlir leaves the arguments of a first launch in a cycle
    now = bridges.snapshot()
    assert (now.peak_bytes, now.live_bytes) == (host.nbytes, 0)


def test_an_arrays_memory_size_is_not_its_slabs(caching_pool, cuda):
    allocate("numba", 2 * MIB)
    on_device(caching_pool).drain()
    array = cuda.device_array(100)[10:]
    assert cuda.cudadrv.driver.device_memory_size(array) == 720


@pytest.mark.mlir
def test_the_helpers_arrays_suit_the_successor_after_numba_cuda_arrives():
    script("""
        import bridges, numba_cuda_mlir.cuda
        from numba_cuda_mlir.numba_cuda.typing.typeof import typeof
        bridges.install("driver")
        alone = bridges.device_array(3)
        import numba.cuda
        beside = bridges.device_array(3)
        assert type(beside) is numba.cuda.devicearray.DeviceNDArray is not type(alone)
        assert typeof(beside) == typeof(alone)
    """)
