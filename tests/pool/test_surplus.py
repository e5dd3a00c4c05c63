"""What Numba and RMM would have given back to the card does not stay idle for good."""

import gc
import random
from types import SimpleNamespace

import cupy
import pytest

import bridges
from bridges._pool import surplus
from bridges._pool.library import registry
from bridges._pool.source import Usage
from tests.fake.hardware import CARD_BYTES
from tests.pool.test_streams import loose
from tests.support import MIB, allocate, on_device, script

pytestmark = pytest.mark.fake
FIFTH = CARD_BYTES // 5


def reserved():
    return bridges.snapshot().reserved_bytes


@pytest.mark.parametrize("name", ["cupy", "torch", "driver"])
@pytest.mark.parametrize("nbytes", [MIB, 30 * MIB, 1200 * MIB])
def test_at_most_a_fifth_of_the_card_stays(name, nbytes):
    bridges.install(name)
    for library in ["numba"] + ["rmm"] * (name != "driver"):  # There RMM frees without us.
        arrays = [allocate(library, nbytes) for _ in range(1200 * MIB // nbytes)]
        del arrays
        assert reserved() <= FIFTH + 8 * MIB


def test_less_than_that_stays_for_the_next_array_and_so_does_all_of_cupys(fake):
    bridges.install("cupy")
    for library, nbytes in (("numba", 300 * MIB), ("cupy", 1200 * MIB)):
        allocate(library, nbytes)
        assert reserved() >= nbytes


def test_cupy_using_it_for_a_while_does_not_make_it_cupys():
    bridges.install("cupy")
    other = allocate("rmm", 300 * MIB)
    allocate("rmm", 300 * MIB)
    for _ in range(3):
        allocate("cupy", 300 * MIB)
    del other
    assert reserved() == 0


@pytest.mark.parametrize("library", ["numba", "rmm"])
def test_nothing_stays_on_a_card_that_is_nearly_full(fake, library):
    bridges.install("cupy")
    array = allocate(library, 100 * MIB)
    crowd = fake.allocate(fake.cards[0].free_bytes() - 10 * MIB)
    del array
    fake.free(crowd)
    assert reserved() == 0


def test_outside_the_librarys_own_wait_none_is_made_for_a_busy_stream(fake):
    bridges.install("cupy")
    array = allocate("numba", 100 * MIB)
    crowd = fake.allocate(fake.cards[0].free_bytes() - 120 * MIB)
    with loose() as stream:
        kernel = fake.run(0, 0, stream.ptr)
    del array
    allocate("numba", 20 * MIB), allocate("cupy", 10 * MIB)
    assert not kernel.done
    fake.free(crowd)


def test_on_a_full_card_a_slab_is_cut_rather_than_waited_for(fake):
    bridges.install("cupy")
    allocate("cupy", 1900 * MIB)
    with loose() as stream:
        kernel = fake.run(0, 0, stream.ptr)
    assert allocate("cupy", 300 * MIB).size and not kernel.done


def test_pytorch_gets_it_if_it_starts_while_a_short_kernel_runs():
    script("""
        import threading, bridges, cupy, torch
        from tests.support import MIB, allocate
        bridges.install()
        allocate("numba", 300 * MIB)
        threading.Timer(0.05, fake.finish, [[fake.run(0, 0)]]).start()
        allocate("torch", 2000 * MIB)
    """)


def test_buffers_of_all_sizes_that_come_and_go_waste_little(fake, monkeypatch):
    monkeypatch.setattr(surplus, "time", SimpleNamespace(monotonic=float))  # The loop is quick.
    bridges.install("cupy")
    free_at_first = fake.cards[0].free_bytes()  # Earlier tests may have left memory for good.
    rng, live, most_live, peak = random.Random(0), [], 1000 * MIB, 0
    for _ in range(1500):
        nbytes = int(2 ** rng.uniform(10, 25.6))
        while nbytes + sum(buffer.size for buffer in live) > most_live:
            del live[rng.randrange(len(live))]
        live.append(allocate("rmm", nbytes))
        peak = max(peak, free_at_first - fake.cards[0].free_bytes())
    assert peak <= 1.35 * most_live


@pytest.mark.parametrize("order", ["import rmm; install()", "install(); import rmm"])
def test_auto_makes_no_rmm_pool_and_adopts_the_one_that_cudf_would_share(order):
    script(f"""
        import bridges
        from bridges import install
        from tests.support import MIB, allocate
        {order}
        kept = allocate("rmm", 300 * MIB), allocate("rmm", 1024)
        now = bridges.snapshot()
        assert (now.pool, now.source) == ("cupy", "cupy") and now.reserved_bytes < 301 * MIB
        __import__("sys").modules["cudf"] = bridges
        rmm.reinitialize(pool_allocator=True)
        array = allocate("numba", MIB)
        assert bridges.snapshot().source == "rmm" and bridges.snapshot().libraries["rmm"].shared
        fake.select(1)
        assert allocate("numba", MIB).size and bridges.snapshot().source == "cupy"
        fake.select(0)
        rmm.reinitialize()
        assert allocate("rmm", MIB).size and bridges.snapshot().source == "cupy"
    """)


def test_nor_does_it_make_one_when_the_resource_that_it_began_with_goes():
    script("""
        import bridges, rmm
        from tests.support import MIB, allocate
        rmm.reinitialize(pool_allocator=True)
        assert bridges.install().snapshot().pool == "rmm"
        rmm.reinitialize()
        assert allocate("rmm", MIB).size and bridges.snapshot().source == "cupy"
    """)


def test_without_cudf_a_later_resource_is_for_rmm_alone():
    script("""
        import bridges, cupy, pytest, rmm, torch
        from tests.support import MIB, allocate
        bridges.install()
        with pytest.warns(RuntimeWarning, match="rmm is not on the shared pool"):
            rmm.reinitialize(pool_allocator=True)
        allocate("cupy", 1200 * MIB)
        cupy.get_default_memory_pool().free_all_blocks()
        allocate("torch", 1200 * MIB)
    """)


@pytest.mark.parametrize("library", ["numba", "rmm"])
@pytest.mark.parametrize("has_fraction", [False, True])
def test_a_training_loop_keeps_pytorchs_cache(library, has_fraction):
    script(f"""
        import types, bridges, rmm, torch
        from bridges._pool import surplus
        from tests.support import MIB, allocate
        surplus.time = types.SimpleNamespace(monotonic=float)  # The loop is quick.
        bridges.install()
        {has_fraction} and torch.cuda.set_per_process_memory_fraction(0.7)
        count, nbytes = (20, 500 * MIB) if {has_fraction} else (42, 20 * MIB)
        for step in range(20):
            before = torch._C.caches[0].growths
            tensors = [allocate("torch", 46 * MIB) for _ in range(count)]
            array = allocate({library!r}, nbytes)
            del tensors, array
            assert step < 10 or torch._C.caches[0].growths == before
    """)


def test_stranded_memory_that_cannot_go_back_is_not_asked_about_again():
    script("""
        import bridges, cupy, torch
        from tests.support import MIB, allocate
        allocate("cupy", 300 * MIB)
        pins_the_slab = allocate("cupy", MIB)
        bridges.install().snapshot()
        torch.cuda.init()
        allocate("numba", 20 * MIB)
        fake.calls.clear()
        for _ in range(50):
            allocate("numba", 20 * MIB)
        assert fake.calls["cuThreadExchangeStreamCaptureMode"] and not fake.calls["cuMemFree"]
    """)


@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_a_card_that_has_more_than_it_says_is_not_taken_at_its_word(fake, monkeypatch, name):
    bridges.install(name)
    kept = allocate("cupy", 1200 * MIB)
    with pytest.raises(MemoryError):
        allocate("cupy", kept.size)
    monkeypatch.setattr(fake.cards[0], "free_bytes", lambda: 10 * MIB)
    assert allocate("cupy", 300 * MIB).size


def test_what_is_dropped_inside_a_private_pool_of_pytorchs_goes_back_afterwards():
    import torch

    bridges.install()
    array = allocate("numba", 1200 * MIB)
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        del array
    assert reserved() == 0


@pytest.mark.parametrize("library", ["cupy", "rmm"])
def test_a_loop_neither_searches_all_objects_nor_reads_the_sources_figures(monkeypatch, library):
    def loop():
        for _ in range(3):
            allocate(library, 100 * MIB)
            assert pool.streams.become_idle(True)

    pool = on_device(bridges.install("torch"))
    loop()
    with monkeypatch.context() as patch:
        patch.setattr(gc, "get_referrers", lambda _: calls.append("searched") or [])
        patch.setattr(pool.source, "usage", lambda: calls.append("read") or Usage(0, 0))
        calls = []
        loop()
    assert not calls
    stream = cupy.cuda.Stream(non_blocking=True)
    assert stream.ptr in dict(registry["cupy"].streams(0))
