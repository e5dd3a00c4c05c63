"""PyTorch's own figures and settings mean what they do without us."""

import pytest

from tests.support import script

START = """
        import bridges, cupy, pytest, torch
        from tests.support import MIB, address, allocate, contents, fill, numba_cuda
        torch.cuda.init()
"""
# On a GPU, all but 1.5 GiB of the card is taken first.
CROWD = """
        from tests.fitting import Bare
        numba_cuda().current_context()
        crowd = Bare(bridges.snapshot().card_free_bytes - 1536 * MIB)
"""


def test_freed_arrays_do_not_count_in_memory_allocated():
    script(f"""{START}
        bridges.install()
        kept = allocate("cupy", 64 * MIB)
        for _ in range(100):
            allocate("cupy", 12 * MIB), address(allocate("numba", 4 * MIB))
        with cupy.cuda.Stream(non_blocking=True):
            allocate("cupy", 20 * MIB)
        assert bridges.snapshot().held_bytes and torch.cuda.memory_allocated() == kept.size
    """)


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_memory_fraction_is_for_tensors(when):
    script(f"""{START}
        card = bridges.snapshot().card_total_bytes
        set_fraction = lambda: torch.cuda.set_per_process_memory_fraction(200 * MIB / card)
        {when == "before"} and set_fraction()
        bridges.install()
        for _ in range(100):
            allocate("cupy", 12 * MIB)
        {when == "after"} and set_fraction()
        arrays = [allocate(library, 12 * MIB) for library in ("cupy", "numba") * 6]
        assert allocate("torch", 194 * MIB) is not None
        assert "fraction" in bridges.snapshot().libraries["torch"].reason
    """)


def test_switching_its_cache_off_leaves_tensors_whole():
    script(f"""{START}
        bridges.install()
        first, array = allocate("torch", 2 * MIB), allocate("cupy", 2 * MIB)
        fill(tensor := allocate("torch", 2 * MIB), 7, 2 * MIB)
        assert address(tensor) == address(array) + 2 * MIB, "the two must share a slab"
        torch.cuda.memory.caching_allocator_enable(False)
        del array
        bridges.trim()
        fill(later := allocate("cupy", 20 * MIB), 9, 20 * MIB)
        assert contents(tensor, 2 * MIB) == {{7}} and bridges.snapshot().source == "cupy"
        assert torch.cuda.memory_allocated() == 4 * MIB
        torch.cuda.memory.caching_allocator_enable(True)
        again = allocate("cupy", 40 * MIB)
        assert torch.cuda.memory_allocated() == 44 * MIB
    """)


@pytest.mark.parametrize("name", ["auto", "torch"])
@pytest.mark.parametrize("how", ["variable", "call"])
def test_no_block_comes_from_it_if_its_cache_was_off_from_the_start(how, name):
    script(
        f"""{START}
        {how == "call"} and torch.cuda.memory.caching_allocator_enable(False)
        bridges.install({name!r})
        fill(array := allocate("cupy", MIB), 7, MIB)
        torch.cuda.memory.caching_allocator_enable(True)
        del array
        bridges.trim()
        assert bridges.snapshot().reserved_bytes == 0
        """,
        **({"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if how == "variable" else {}),
    )


def test_the_accelerators_empty_cache_gets_what_we_hold():
    script(f"""{START}
        bridges.install()
        for _ in range(100):
            allocate("cupy", 12 * MIB)
        torch.accelerator.empty_cache()
        assert torch.cuda.memory_reserved() == 0
    """)


@pytest.mark.fake
def test_a_library_that_cannot_empty_its_cache_stops_no_other_step():
    script("""
        import bridges, cupy, torch
        from bridges._pool.library import registry
        from tests.support import MIB, allocate
        torch._C.state.backend = "pluggable"
        torch.cuda.init()
        early = allocate("cupy", 1200 * MIB)
        bridges.install("direct")
        del early
        assert bridges.trim() == 1200 * MIB
        def fail(device):
            raise RuntimeError
        registry["torch"].empty_cache = fail
        cycle = [allocate("cupy", 1200 * MIB)]
        cycle.append(cycle)
        del cycle
        allocate("numba", 1200 * MIB)
    """)


@pytest.mark.alone
@pytest.mark.parametrize("nbytes", ["4 * MIB", "800 * MIB"])
def test_a_refusal_that_we_recover_from_fires_no_observer(nbytes):
    script(f"""{START}
        pool, fired = bridges.install(), []
        torch._C._cuda_attach_out_of_memory_observer(lambda *figures: fired.append(figures))
        {CROWD}
        arrays, spills = [], []
        pool.on_out_of_memory(lambda nbytes: spills.append(arrays.pop()) or spills.clear() or True)
        for _ in range(2000 * MIB // ({nbytes})):
            arrays.append(allocate("cupy", {nbytes}))
        assert len(arrays) < 2000 * MIB // ({nbytes}) and not fired
    """)


@pytest.mark.alone
def test_no_block_lands_in_a_pool_that_is_kept_for_emergencies():
    script(f"""{START}
        bridges.install()
        spare = torch.cuda.MemPool(use_on_oom=True)
        with torch.cuda.use_mem_pool(spare):
            start = address(allocate("torch", 100 * MIB))
            keeps_the_slab = allocate("torch", 2 * MIB)
        {CROWD}
        with pytest.raises(MemoryError):
            arrays = []
            while True:
                arrays.append(allocate("cupy", 6 * MIB))
                assert not start <= address(arrays[-1]) < start + 100 * MIB
    """)


def test_cupys_free_all_blocks_leaves_pytorch_a_cache_that_is_mostly_its_own():
    script("""
        import bridges, cupy, torch
        from tests.support import MIB, allocate
        bridges.install()
        allocate("torch", 100 * MIB), allocate("cupy", 2 * MIB)
        pool, reserved = cupy.get_default_memory_pool(), torch.cuda.memory_reserved()
        pool.free_all_blocks()
        assert (pool.total_bytes(), torch.cuda.memory_reserved()) == (0, reserved)
        allocate("cupy", 300 * MIB)
        pool.free_all_blocks()
        assert (pool.total_bytes(), torch.cuda.memory_reserved()) == (0, 0)
    """)
