"""A loop stops asking the source for memory, because a region can serve its own request again."""

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import bridges
from tests.support import KIB, MIB, engine_of, script

pytestmark = pytest.mark.fake


def turn(pool, fake, nbytes):
    """Allocate a block, free it, and let its fence pass. Returns how many regions there are."""
    engine = engine_of(pool)
    pool.allocate(nbytes).release()
    for _ in range(2):
        engine.fence(engine.held.advance)
        fake.finish()
    return len(engine.held.regions())


@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(nbytes=st.integers(2, MIB), shortfall=st.floats(0, 0.1))
@example(nbytes=41 * 512, shortfall=0.03)
def test_a_size_just_above_an_earlier_one_takes_one_region(caching_pool, fake, nbytes, shortfall):
    bridges.trim()
    turn(caching_pool, fake, int(nbytes * (1 - shortfall)))
    counts = [turn(caching_pool, fake, nbytes) for _ in range(3)]
    assert counts[0] == counts[-1] <= 2


def test_sizes_that_creep_up_share_regions(caching_pool, fake):
    counts = [turn(caching_pool, fake, 64 * KIB + step * 512) for step in range(64)]
    assert counts[-1] <= 8


@pytest.mark.parametrize("first_import", ["cupy", "rmm"])
def test_a_standby_that_rounds_sizes_differently_is_asked_once(first_import):
    script(f"""
        import bridges, {first_import}
        from tests.test_reuse import turn
        pool = bridges.install()
        import torch
        torch.cuda.init()
        with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
            assert bridges.snapshot().source == {first_import!r}
            assert [turn(pool, fake, 1000) for _ in range(3)] == [1, 1, 1]
    """)
