"""RMM's resources are adopted, and RMM's own calls go on working."""

import gc

import cupy
import pytest
import rmm
import rmm.statistics

import bridges
from bridges._cuda import memory
from bridges._pool.library import registry
from tests.support import MIB, address, allocate, contents, fill, script


def new_pool():
    return rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), initial_pool_size=0)


@pytest.mark.parametrize(
    ("name", "native"), [("cupy", 0), ("direct", 0), ("rmm", 1), ("driver", 1)]
)
def test_rmm_joins_natively_where_it_can(name, native):
    pool = bridges.install(name)
    buffer = allocate("rmm", MIB)
    now = bridges.snapshot()
    assert (now.live_bytes, now.native_bytes, len(pool.allocations)) == (
        MIB,
        native * MIB,
        1 - native,
    )
    record = now.libraries["rmm"]
    assert (record.shared, record.recovers, record.stream_safe) == (True, True, not native)
    del buffer


def test_our_own_pool_starts_small():
    bridges.install("rmm")
    array = allocate("numba", 1000)
    assert bridges.snapshot().reserved_bytes <= MIB
    del array


@pytest.mark.parametrize("given", [True, False])
def test_a_resource_is_used_with_its_adaptors(given):
    counted = rmm.mr.StatisticsResourceAdaptor(new_pool())
    if not given:
        rmm.mr.set_current_device_resource(counted)
    bridges.install(bridges.RmmPool(counted) if given else "auto")
    arrays = [allocate(library, MIB) for library in ("numba", "cupy", "rmm")]
    assert counted.allocation_counts.current_bytes == 3 * MIB
    if not given:
        assert rmm.mr.get_current_device_resource().allocation_counts.current_bytes == MIB
    del arrays


def test_managed_memory_is_adopted_or_refused():
    rmm.reinitialize(managed_memory=True)
    with pytest.raises(RuntimeError, match="ManagedMemoryResource.*would drop"):
        bridges.install("cupy")
    bridges.install()
    assert all(
        memory.locate(address(a)).host_visible
        for a in [allocate("cupy", 99), allocate("numba", 99)]
    )


def test_a_cell_that_passes_the_current_resource_can_run_again(pool):
    for _ in range(2):
        bridges.install(bridges.RmmPool(rmm.mr.get_current_device_resource()))
        assert address(allocate("numba", MIB))
    with pytest.raises(TypeError, match="RMM memory resource"):
        bridges.RmmPool("pool")


def test_an_adaptor_put_on_after_install_still_shares(pool):
    counted = rmm.mr.StatisticsResourceAdaptor(rmm.mr.get_current_device_resource())
    rmm.mr.set_current_device_resource(counted)
    allocate("rmm", MIB)
    bridges.trim()
    bridges.install()
    buffer = allocate("rmm", MIB)
    now = bridges.snapshot()
    assert now.libraries["rmm"].shared
    assert now.live_bytes == counted.allocation_counts.current_bytes == MIB
    del buffer


@pytest.mark.parametrize("name", ["rmm", "driver"])
def test_a_limit_set_under_an_adaptor_warns_and_binds_once_it_is_off(name):
    bridges.install(name)
    with rmm.statistics.statistics():
        with pytest.warns(RuntimeWarning, match="not bound by the limit.*Set the limit first"):
            bridges.install(limit="64MiB")
        assert "not bound" in bridges.snapshot().libraries["rmm"].reason
        with pytest.raises(MemoryError):
            allocate("numba", 65 * MIB)
    bridges.install()
    assert "not bound" not in bridges.snapshot().libraries["rmm"].reason
    with pytest.raises(MemoryError):
        allocate("rmm", 65 * MIB)


def test_a_limit_that_cannot_be_lifted_under_an_adaptor_still_shows():
    bridges.install("rmm", limit="64MiB")
    with rmm.statistics.statistics():
        with pytest.warns(RuntimeWarning, match="keeps to 64.0 MiB"):
            bridges.install(limit=None)
        with pytest.raises(bridges.OutOfMemoryError) as caught:
            allocate("numba", 65 * MIB)
        assert (caught.value.cause, caught.value.limit_bytes) == ("limit", 64 * MIB)
    bridges.install()
    assert allocate("numba", 65 * MIB) is not None


def test_through_the_callback_a_limit_changes_under_an_adaptor():
    bridges.install("rmm")
    early = allocate("rmm", MIB)
    bridges.install(limit="64MiB")  # with a buffer out, RMM goes over to the callback
    with rmm.statistics.statistics():
        bridges.install(limit=None)
        assert allocate("rmm", 65 * MIB).size == 65 * MIB
    del early


def test_uninstall_under_an_adaptor_does_not_warn():
    cupy.get_default_memory_pool().set_limit(64 * MIB)
    bridges.install("rmm").snapshot()
    rmm.statistics.enable_statistics()
    bridges.uninstall()
    assert not any(record.shared for record in bridges.snapshot().libraries.values())


def test_a_resource_set_after_install_is_left_alone(pool):
    theirs = new_pool()
    rmm.mr.set_current_device_resource(theirs)
    assert "has left" in bridges.snapshot().libraries["rmm"].reason
    bridges.uninstall()
    assert rmm.mr.get_current_device_resource() is theirs


def test_reinitialize_under_live_arrays(pool):
    old = [allocate(library, MIB) for library in ("numba", "cupy", "rmm")]
    for array in old:
        fill(array, 3, MIB)
    rmm.reinitialize()
    new = [allocate(library, MIB) for library in ("numba", "cupy", "rmm")]
    for array in new:
        fill(array, 4, MIB)
    assert bridges.snapshot().live_bytes == 6 * MIB
    assert all(contents(array, MIB) == {3} for array in old)


def test_the_rmm_pool_follows_reinitialize():
    bridges.install("rmm")
    old = [allocate("numba", 1000) for _ in range(200)]
    rmm.reinitialize(managed_memory=True)
    del old
    assert all(
        memory.locate(address(a)).host_visible
        for a in [allocate("numba", 1000), allocate("rmm", 9)]
    )


def test_another_pool_says_when_reinitialize_takes_rmm_away():
    bridges.install("cupy")
    with pytest.warns(RuntimeWarning, match=r'install\("rmm"\)'):
        rmm.reinitialize(pool_allocator=True, initial_pool_size=MIB)
    assert not bridges.snapshot().libraries["rmm"].shared


@pytest.mark.gpu
def test_a_figure_that_the_resource_cannot_know_is_none():
    bridges.install(bridges.RmmPool(rmm.mr.CudaAsyncMemoryResource()))
    array = allocate("numba", MIB)
    assert bridges.snapshot().reserved_bytes is None and bridges.trim() is None
    del array


@pytest.mark.gpu
def test_rmms_log_is_complete_at_exit(tmp_path):
    script(f"""
        import cupy, rmm, bridges
        rmm.reinitialize(logging=True, log_file_name={str(tmp_path / "log.csv")!r})
        bridges.install()
        array = cupy.empty(12345, "u1")
    """)
    assert ",12345," in (tmp_path / "log.dev0.csv").read_text()


@pytest.mark.parametrize("name", ["auto", "cupy"])
@pytest.mark.parametrize("module", ["cudf.pandas", "cuml.accel"])
def test_an_accelerator_started_after_install_keeps_its_managed_memory(tmp_path, name, module):
    (tmp_path / "cudf").mkdir(), (tmp_path / "cuml/accel").mkdir(parents=True)
    (tmp_path / "cudf/__init__.py").touch()
    (tmp_path / "cuml/__init__.py").write_text("import cuml.accel")
    (tmp_path / "cuml/accel/__init__.py").write_text("from cuml.accel.core import install")
    (tmp_path / ("cudf/pandas.py" if "pandas" in module else "cuml/accel/core.py")).write_text(
        "from rmm import mr\n"
        "def install():\n"
        "    if isinstance(mr.get_current_device_resource(), mr.CudaMemoryResource):\n"
        "        mr.set_current_device_resource(mr.ManagedMemoryResource())\n"
    )
    script(f"""
        import contextlib, sys, pytest, bridges, rmm
        from bridges._cuda import memory
        from numba import cuda
        from tests.support import allocate
        cuda.current_context()
        sys.path.insert(0, {str(tmp_path)!r})
        bridges.install({name!r}).snapshot()
        import {module}
        told = pytest.warns(RuntimeWarning, match="rmm is not on the shared pool")
        with told if {name == "cupy"} else contextlib.nullcontext():
            {module}.install()
        buffer = allocate("rmm", 100)
        assert bridges.snapshot().libraries["rmm"].shared == {name == "auto"}
        assert memory.locate(buffer.ptr).host_visible
    """)


@pytest.mark.parametrize("name", ["rmm", "cupy", "driver"])
def test_a_replaced_resource_lives_until_it_is_empty(name):
    def is_alive():
        gc.collect()
        return any(id(each.resource) == identity for each in registry["rmm"]._kept)

    bridges.install(name)
    allocate("numba", 8)
    resource, stream = rmm.mr.get_current_device_resource(), rmm.pylibrmm.stream.DEFAULT_STREAM
    ptr, identity = resource.allocate(MIB, stream), id(resource)  # This is how C++ has a buffer.
    bridges.install("direct")
    bridges.trim()
    assert is_alive()
    resource.deallocate(ptr, MIB, stream)
    bridges.trim()
    assert not is_alive()
