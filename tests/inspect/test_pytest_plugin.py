"""The fixtures and the mark, by nested pytest."""

import pytest

from tests.support import ACTIVATE, FAKE, run


@pytest.fixture
def nested(tmp_path):
    def run_pytest(source):
        (tmp_path / "conftest.py").write_text(ACTIVATE + "; tests.fake.add_packages()" * FAKE)
        (tmp_path / "test_it.py").write_text(source)
        return run("-m", "pytest", "-q", "-rfE", "-p", "bridges.pytest_plugin", cwd=tmp_path).stdout

    return run_pytest


def test_a_leak_fails_with_its_line(nested):
    printed = nested("""import cupy, pytest, rmm, bridges
cache = []
def test_leaks(no_gpu_leaks):
    cache.append(cupy.empty(1000, "u1"))
def test_leaks_natively(no_gpu_leaks):
    cache.append(rmm.DeviceBuffer(size=999, mr=rmm.mr.get_current_device_resource()))
@pytest.fixture
def data(no_gpu_leaks):
    return cupy.empty(8)
def test_is_clean(no_gpu_leaks, data):
    local, cycle = cupy.empty(8), [cupy.empty(8)]
    cycle.append(cycle)
def test_fails_by_itself(no_gpu_leaks):
    local = cupy.empty(8)
    assert False, "its own failure"
def test_asks_too_late(request):
    request.getfixturevalue("no_gpu_leaks")
def test_leaves_the_pool(no_gpu_leaks):
    cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
def test_the_pool_is_gone():
    assert bridges.current_pool() is None
""")
    assert "5 failed, 2 passed" in printed and "cache[0]" in printed
    assert "test_it.py:4 | cupy" in printed and "1000 B" in printed and "999 B" in printed
    assert "test_it.py:14 |" not in printed


def test_it_costs_nothing_where_unused(nested):
    assert "1 passed" in nested("""import sys
def test_it():
    ours = {name for name in sys.modules if name.startswith("bridges.")}
    assert ours == {"bridges.errors", "bridges.pytest_plugin"}
""")


@pytest.mark.gpu
def test_a_leak_inside_a_kernel_fails(nested):
    printed = nested("""import numpy as np, bridges
from numba import cuda
SOURCE = '''
#include <nrt.cuh>
extern "C" __device__ int forget(int *result) { *result = NRT_Allocate(64) != 0; return 0; }
'''
def test_is_clean(no_gpu_leaks):
    bridges.nrt.enable()
    @cuda.jit
    def kernel(out):
        out[0] = np.ones(out.size).size
    kernel[1, 1](cuda.device_array(1))
def test_leaks(no_gpu_leaks):
    forget = cuda.declare_device("forget", "int32()")
    @cuda.jit(link=[cuda.CUSource(SOURCE, nrt=True)])
    def kernel(out):
        out[0] = forget()
    kernel[1, 3](cuda.device_array(1))
""")
    assert "1 failed, 1 passed" in printed and "3 not freed" in printed, printed


def test_a_peak_over_the_limit_fails_with_its_lines(nested):
    printed = nested("""import cupy, pytest, torch
older = cupy.empty(30 << 20, "u1")
def both():
    array = cupy.empty(6 << 20, "u1")
    return torch.empty(6 << 20, dtype=torch.uint8, device="cuda")
@pytest.mark.limit_gpu_memory("10 MB")
def test_over(): both()
@pytest.mark.limit_gpu_memory("13mib")
def test_under(no_gpu_leaks): both(); both()
@pytest.mark.limit_gpu_memory("8")
def test_ambiguous(): pass
@pytest.mark.limit_gpu_memory
def test_no_size(): pass
""")
    assert "3 failed, 1 passed" in printed and "limit of 9.5 MiB. Peak: 12.0 MiB" in printed, (
        printed
    )
    assert "test_it.py:4 | cupy" in printed and "test_it.py:5 | torch" in printed
    assert "ambiguous" in printed and "takes one size" in printed


def test_tensors_count_as_leaks_only_when_that_is_asked_for(nested):
    printed = nested("""import torch
cache = []
def leak():
    cache.append(torch.empty(4096, dtype=torch.uint8, device="cuda"))
def test_not_asked(no_gpu_leaks): leak()
def test_asked(no_tensor_leaks): leak()
def test_a_workspace_is_no_leak(no_tensor_leaks):
    torch._C._cuda_cudaCachingAllocator_raw_alloc(4096, 0)
""")
    assert "1 failed, 2 passed" in printed and "FAILED test_it.py::test_asked" in printed, printed
    assert "test_it.py:4 | torch" in printed


def test_an_array_that_an_earlier_test_left_is_not_counted(nested):
    printed = nested("""import bridges, cupy, pytest
left = []
def test_leaves_an_array():
    left.append(cupy.empty(8 << 20, "u1"))
def test_is_clean(no_gpu_leaks):
    cupy.empty(100, "u1")
@pytest.fixture
def pool():
    yield bridges.install()
    bridges.uninstall()
def test_tracks(pool):
    with bridges.track() as t:
        cupy.empty(100, "u1")
    assert t.peak_bytes == 100 and "native" not in repr(t)
""")
    assert "3 passed" in printed, printed


def test_what_is_cached_on_purpose_can_be_allowed(nested):
    printed = nested("""import cupy, pytest, torch
cache = []
def table():
    cache.append(cupy.empty(600_000, "u1"))
def leak():
    cache.append(cupy.empty(600_000, "u1"))
@pytest.mark.limit_gpu_leaks("1 MB")
def test_each_line_is_under(): table(); leak()
@pytest.mark.limit_gpu_leaks("1 MB")
def test_one_line_is_over(): table(); leak(); leak()
not_the_table = pytest.mark.limit_gpu_leaks(0, filter_fn=lambda left: left.line != "test_it.py:4")
@not_the_table
def test_is_filtered(no_gpu_leaks): table()
@not_the_table
def test_is_not_filtered(no_tensor_leaks):
    cache.append(torch.empty(4096, dtype=torch.uint8, device="cuda"))
@pytest.mark.limit_gpu_leaks("1 MB", filter_fn="table")
def test_a_bad_filter(): pass
""")
    assert "3 failed, 2 passed" in printed and "must be callable" in printed, printed
    assert "test_it.py:6 | cupy" in printed and "test_it.py:4 |" not in printed
    assert "test_it.py:16 | torch" in printed
