"""The costly steps of recovery are not repeated in vain, and none that matters is left out."""

import gc
import random

import cupy
import pytest

import bridges
from bridges._pool import recovery
from tests.support import MIB, allocate


@pytest.fixture
def collections(monkeypatch):
    """The full ones that we or CuPy ask for. A rest lasts for the whole test."""
    collect, full = gc.collect, []

    def counted(generation=2):
        full.extend([generation] * (generation == 2))
        return collect(generation)

    monkeypatch.setattr(recovery, "_REST_AFTER_A_SEARCH", 10**9)
    monkeypatch.setattr(gc, "collect", counted)
    return full


@pytest.mark.parametrize("library", ["numba", "cupy", "rmm"])
@pytest.mark.parametrize("limit", ["320MiB", pytest.param(None, marks=pytest.mark.fake)])
def test_spilling_at_every_step_does_not_collect_every_time(pool, collections, library, limit):
    bridges.install(limit=limit)
    chunks = []
    pool.on_out_of_memory(lambda nbytes: chunks.pop(0) is not None)
    for _ in range(60):
        chunks.append(allocate(library, 64 * MIB))
    assert len(chunks) < 32 and len(collections) <= 4
    chunks.clear()


@pytest.mark.parametrize("library", ["numba", "rmm"])
def test_nor_does_a_search_for_a_batch_size(collections, library):
    bridges.install("cupy", limit="320MiB")
    model = allocate(library, 200 * MIB)
    for nbytes in range(300, 130, -10):
        with pytest.raises(MemoryError):
            allocate(library, nbytes * MIB)
    assert len(collections) == 2 and model.size


def test_cupy_still_gets_old_garbage_before_it_fails_as_it_does_alone(collections):
    bridges.install("cupy", limit="320MiB")
    model = [allocate("cupy", 200 * MIB)]
    model.append(model)
    for _ in range(4):
        with pytest.raises(MemoryError):
            allocate("cupy", 200 * MIB)
    del model
    assert allocate("cupy", 200 * MIB).size


def test_no_more_requests_fail_near_a_limit_than_under_cupys_own(collections):
    def failures():
        rng, live, count = random.Random(0), [], 0
        for _ in range(600):
            nbytes = int(2 ** rng.uniform(12, 24.5))
            while nbytes + sum(array.size for array in live) > 0.8 * limit:
                del live[rng.randrange(len(live))]
            try:
                live.append(allocate("cupy", nbytes))
            except MemoryError:
                count += 1
        return count

    limit = 256 * MIB
    cupy.get_default_memory_pool().set_limit(limit)
    theirs = failures()
    cupy.get_default_memory_pool().set_limit(0)
    cupy.get_default_memory_pool().free_all_blocks()
    bridges.install("cupy", limit=limit)
    assert theirs and failures() <= theirs
