"""A loop stops asking the source for memory, because a region can serve its own request again."""

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import bridges
from tests.support import KIB, MIB, allocate, on_device, script

pytestmark = pytest.mark.fake


def turn(pool, nbytes):
    """Allocate a block and free it. Returns how many regions there are."""
    allocate("numba", nbytes)
    return on_device(pool).held.count()


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(nbytes=st.integers(2, MIB), shortfall=st.floats(0, 0.1))
@example(nbytes=41 * 512, shortfall=0.03)
def test_a_size_just_above_an_earlier_one_takes_one_region(caching_pool, nbytes, shortfall):
    bridges.trim()
    turn(caching_pool, int(nbytes * (1 - shortfall)))
    counts = [turn(caching_pool, nbytes) for _ in range(3)]
    assert counts[0] == counts[-1] <= 2


def test_sizes_that_creep_up_share_regions(caching_pool):
    counts = [turn(caching_pool, 64 * KIB + step * 512) for step in range(64)]
    assert counts[-1] <= 8


@pytest.mark.parametrize(("name", "standby"), [("auto", "cupy"), ("torch", "driver")])
def test_a_standby_that_rounds_sizes_differently_is_asked_once(name, standby):
    script(f"""
        import bridges, cupy
        from tests.pool.test_reuse import turn
        pool = bridges.install({name!r})
        import torch
        torch.cuda.init()
        with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
            assert bridges.snapshot().source == {standby!r}
            assert [turn(pool, 1000) for _ in range(3)] == [1, 1, 1]
    """)
