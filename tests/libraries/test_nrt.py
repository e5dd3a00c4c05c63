"""Allocation inside kernels. Each test has its own process, as the runtime's state is global."""

import pytest

import bridges
from tests.support import POOLS, script

KERNEL = """
    import numpy as np, pytest, bridges
    import numba.cuda as cuda  # also under --mlir, whose arrays do not use the runtime
    bridges.install({name!r}, hold_limit=0)
    bridges.nrt.enable(heap_size="64 MiB")

    def source(out, length):
        scratch = np.empty(length, np.float64)
        scratch[length - 1] = 5
        out[0] = scratch[length - 1]

    kernel, out = cuda.jit(source), cuda.to_device(np.zeros(1))
    kernel[1, 1](out, 4 << 20)  # more than the default heap
    assert out[0] == 5
"""


@pytest.mark.gpu
@pytest.mark.parametrize("name", POOLS)
def test_kernels_allocate_also_after_a_reset(name):
    script(
        KERNEL.format(name=name)
        + """
    counts = bridges.nrt.stats()
    assert (counts.alloc, counts.mi_alloc) == (counts.free, counts.mi_free), counts
    assert counts.alloc > 0 < counts.mi_alloc
    assert counts.leaked == 0 and bridges.snapshot().nrt == counts
    assert "device heap" in str(bridges.snapshot())
    with pytest.raises(RuntimeError, match="too late"):
        bridges.nrt.enable(heap_size="128MiB")
    bridges.nrt.enable(heap_size="64MiB")

    cuda.current_context().reset()
    bystanders = [cuda.to_device(np.ones(5, np.uint64)) for _ in range(50)]
    cuda.jit(source)[1, 1](out, 10)  # Numba has unloaded the kernels from before
    assert bridges.nrt.stats().alloc == 2 * counts.alloc
    assert all((array.copy_to_host() == 1).all() for array in bystanders)
    """
    )


def test_stats_before_enable_say_what_to_do():
    with pytest.raises(RuntimeError, match=r"nrt\.enable\(\)"):
        bridges.nrt.stats()
    with pytest.raises(ValueError, match="ambiguous"):
        bridges.nrt.enable("64")
    assert bridges.snapshot().nrt is None
