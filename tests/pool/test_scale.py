"""Nothing costs more for there being many graphs, blocks, views or earlier pools."""

import gc
import tracemalloc
import weakref

import pytest

import bridges
from bridges import memory
from bridges._cuda import graphs
from bridges._cuda.memory import Location
from bridges._pool import bounds
from tests.support import KIB, MIB, POOLS, allocate


def test_frees_and_allocations_do_not_ask_every_graph(fake, monkeypatch):
    bridges.install("cupy", hold_limit="1MiB")
    earlier, kept = allocate("cupy", KIB), []
    for _ in range(200):
        with bridges.capture() as graph:
            allocate("cupy", KIB)
        kept.append(graph)
    allocate("cupy", 2 * MIB)
    asked, ask = [], graphs._try_lock
    monkeypatch.setattr(graphs, "_try_lock", lambda *args: asked.append(1) or ask(*args))
    del earlier
    allocate("cupy", 2 * MIB)
    assert 0 < len(asked) < 30
    assert bridges.snapshot().held_bytes == 201 * KIB
    del kept, graph
    bridges.trim()
    assert bridges.snapshot().held_bytes == 0


def test_finding_the_block_around_an_address_does_not_list_the_others():
    pool = bridges.install("cupy")
    blocks = [pool.allocate(512) for _ in range(2000)]
    blocks.append(pool.allocate(3000))
    inside, slab = blocks[-1].ptr + 2000, Location(0, False, 0, 1 << 62, True)
    tracemalloc.start()
    try:
        bounds.check(inside, 1000, slab, "it")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * len(blocks)
    with pytest.raises(ValueError, match="ends after 1,000"):
        memory.memset(inside, 0, 1001)
    for block in blocks:
        block.release()


@pytest.mark.parametrize("made_before_install", [False, True])
def test_a_view_of_a_view_holds_the_first_owner_and_not_the_chain(made_before_install):
    x = allocate("cupy", 100 * MIB) if made_before_install else None
    bridges.install("cupy", limit="150MiB")
    x = allocate("cupy", 100 * MIB) if x is None else x
    links = []
    for _ in range(300):
        links.append(weakref.ref(view := bridges.to_numba(x[1:])))
        x = bridges.to_cupy(view)
    del view
    assert not any(link() for link in links[:-1])
    del x
    assert allocate("numba", 100 * MIB) is not None


def test_a_chain_of_foreign_views_is_unwound_before_an_allocation_fails():
    class Foreign:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    bridges.install("cupy", limit="150MiB", hold_limit="1GiB")
    x = allocate("numba", 100 * MIB)
    for _ in range(50):
        x = bridges.to_numba(Foreign(x))
    del x
    assert allocate("numba", 100 * MIB) is not None


@pytest.mark.parametrize("name", POOLS)
def test_an_unused_pool_is_collected_and_costs_later_ones_nothing(fake, name):
    def driver_calls_of_a_turn():
        fake.calls.clear()
        pools.append(weakref.ref(bridges.install(name)))
        arrays = [allocate(library, KIB) for library in ("numba", "cupy", "rmm", "cuda.core")]
        del arrays
        bridges.uninstall()
        bridges.trim()
        return fake.calls.total()

    pools = []
    gc.disable()
    try:
        calls = [driver_calls_of_a_turn() for _ in range(40)]
    finally:
        gc.enable()
    assert calls[-1] == calls[2]
    gc.collect()
    assert not any(pool() for pool in pools)


def test_sizes_that_never_come_twice_seldom_reach_the_source(fake):
    bridges.install("driver")
    for nbytes in range(100_000, 140_000, 8):
        allocate("cupy", nbytes)
    assert fake.calls["cuMemAllocFromPoolAsync"] < 1000
