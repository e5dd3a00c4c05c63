"""Under "auto", new blocks come from PyTorch's allocator once PyTorch has started CUDA."""

import cupy
import pytest
import rmm

import bridges
from tests.support import FAKE, MIB, NUMBA, address, allocate, contents, fill, launch, script

START = """
    import pytest, bridges, cupy
    from numba import cuda
    from tests.support import MIB, address, allocate, contents, fill
"""


@pytest.fixture
def torch():
    import torch

    return torch


@pytest.mark.parametrize("first_import", ["cupy", "rmm", "sys; sys.modules['cupy'] = None"])
def test_the_same_pool_moves_to_pytorch_when_that_starts_cuda(first_import):
    script(f"""
        import os, bridges, {first_import}
        from tests.support import MIB, allocate, contents, fill
        pool = bridges.install(limit="1GiB")
        pool.on_out_of_memory(print)
        old, dropped = allocate("numba", 3 * MIB), allocate("numba", 200 * MIB)
        fill(old, 7, 3 * MIB)
        del dropped
        before, kind, allocations = bridges.snapshot(), type(pool), pool.allocations
        import torch
        assert bridges.snapshot().source == before.source == before.pool
        assert "PYTORCH_CUDA_ALLOC_CONF" not in os.environ
        assert torch.cuda.get_allocator_backend() == "native"

        tensor = allocate("torch", 5 * MIB)
        new, now = allocate("numba", 4 * MIB), bridges.snapshot()
        assert bridges.current_pool() is pool and type(pool) is kind
        assert pool.allocations is allocations and len(allocations) == 2
        assert (now.pool, now.source, now.limit_bytes) == (before.pool, "torch", 1024 * MIB)
        assert (now.live_bytes, now.native_bytes) == (7 * MIB, 0) and now.libraries["torch"].shared
        assert now.reserved_bytes < 64 * MIB, "the old source stays full"
        assert torch.cuda.memory_allocated() == 9 * MIB and "drawing on torch" in str(now)
        assert contents(old, 3 * MIB) == {{7}}
        pool.remove_callback(print)
        del old, new
        bridges.trim()
        assert bridges.snapshot().reserved_bytes == 0
    """)


@pytest.mark.parametrize("first", ["torch", "numba", "cupy", "rmm"])
def test_a_tensor_and_an_array_reuse_each_others_memory(torch, cuda, first):
    bridges.install(hold_limit="16MiB")
    allocate(first, 200 * MIB)
    cuda.synchronize()
    reserved = torch.cuda.memory_reserved()
    for library in ("torch", "numba", "torch", "cupy", "rmm", "cuda.core"):
        allocate(library, 200 * MIB)
    assert torch.cuda.memory_reserved() == reserved >= 200 * MIB


@pytest.mark.parametrize("is_done", [True, False])
def test_a_numba_array_takes_a_freed_tensors_memory_only_when_that_is_finished(fake, is_done):
    bridges.install()
    ptr = address(allocate("torch", 100 * MIB))
    fake.finish([fake.run(ptr, 100 * MIB)][:is_done])
    assert (address(allocate("numba", 100 * MIB)) == ptr) == is_done


def test_a_freed_array_is_safe_from_the_next_tensor(fake):
    bridges.install(hold_limit="16MiB")
    ptr = launch(fake, allocate("cupy", 100 * MIB), fake.new_stream(non_blocking=True)).ptr
    assert address(allocate("torch", 100 * MIB)) != ptr


def test_tensors_count_in_no_limit_and_no_figure():
    default = cupy.get_default_memory_pool()
    bridges.install(limit="100MiB")
    tensor, array = allocate("torch", 200 * MIB), allocate("cupy", 60 * MIB)
    now = bridges.snapshot()
    assert (now.source, now.live_bytes, now.native_bytes) == ("torch", 60 * MIB, 0)
    del tensor
    assert default.used_bytes() == 60 * MIB and bridges.snapshot().reserved_bytes <= 100 * MIB
    with pytest.raises(MemoryError, match="pass the limit"):
        allocate("numba", 60 * MIB)
    bridges.install(limit=None)
    default.set_limit(size=90 * MIB)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="limit 90.0 MiB"):
        allocate("cupy", 60 * MIB)
    assert address(array)


def test_an_ipc_handle_still_works(cuda):
    bridges.install()
    array = cuda.device_array(100)
    whole, piece = (part.get_ipc_handle()._ipc_handle for part in (array, array[10:]))
    assert (bridges.snapshot().source, piece.offset - whole.offset) == ("torch", 80)


def set_up_an_rmm_pool():
    rmm.mr.set_current_device_resource(
        rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), initial_pool_size=0)
    )


@pytest.mark.parametrize(
    ("steps", "why"),
    [
        (lambda: bridges.install("cupy"), "you chose the cupy pool"),
        (lambda: (bridges.install(), bridges.install("rmm")), "you chose the rmm pool"),
        (lambda: (bridges.install("direct"), bridges.install()), "you chose the direct pool"),
        (lambda: bridges.install(bridges.CupyPool()), "you chose the cupy pool"),
        (lambda: (set_up_an_rmm_pool(), bridges.install()), "memory that you set up"),
        (lambda: (rmm.reinitialize(managed_memory=True), bridges.install()), "that you set up"),
    ],
)
def test_auto_stays_with_a_source_that_the_user_chose(torch, steps, why):
    steps()
    array, now = allocate("numba", MIB), bridges.snapshot()
    record = now.libraries["torch"]
    assert now.source != "torch" and torch.cuda.memory_allocated() < array.size
    assert not record.shared and why in record.reason and 'install("torch")' in record.reason


def test_leaving_torch_out_moves_the_pool_back_and_uninstalling_does_too(torch):
    pool = bridges.install()
    old = allocate("numba", MIB)
    fill(old, 3, MIB)
    bridges.install(libraries=[NUMBA, "cupy"])
    assert bridges.snapshot().source == "cupy" and contents(old, MIB) == {3}
    bridges.install(libraries=None)
    assert bridges.snapshot().source == "torch"
    bridges.uninstall()
    del old
    assert pool.snapshot().source == "cupy" and torch.cuda.memory_allocated() < MIB


@pytest.mark.parametrize("when", ["before", "after"])
def test_with_expandable_segments_auto_keeps_ipc_and_a_named_pool_shares(when):
    turn_on = (
        "torch._C.state.expandable = True"
        if FAKE
        else 'torch._C._accelerator_setAllocatorSettings("expandable_segments:True")'
    )
    script(
        START
        + f"""
    import torch
    bridges.install()
    torch.cuda.init()
    {turn_on if when == "after" else ""}
    array, now = allocate("numba", 30 * MIB), bridges.snapshot()
    assert array.get_ipc_handle() and now.source == "cupy", now
    assert "expandable" in now.libraries["torch"].reason and 'install("torch")' in str(now)
    bridges.install("torch")
    array = allocate("numba", 30 * MIB)
    assert bridges.snapshot().source == "torch" and torch.cuda.memory_allocated() == 30 * MIB
    with pytest.raises(RuntimeError, match="expandable segments"):
        array.get_ipc_handle()
    """,
        **{"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"} if when == "before" else {},
    )


@pytest.mark.parametrize("name", ["auto", "torch"])
def test_nothing_of_ours_lands_in_a_private_pool(torch, name):
    bridges.install(name, hold_limit="1MiB")
    earlier, private = allocate("cupy", 200 * MIB), torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(private):
        array = allocate("cupy", 4 * MIB)
        assert bridges.snapshot().source == {"auto": "cupy", "torch": "driver"}[name]
        del earlier
        bridges.trim()  # PyTorch asserts that its cache is not emptied here.
        tensor = allocate("torch", 2 * MIB)
        before = torch.cuda.memory_allocated()
        bridges.to_cupy(tensor)
        del tensor
        assert torch.cuda.memory_allocated() == before - 2 * MIB, "we kept one of its tensors"
    slabs = [slab for slab in torch.cuda.memory_snapshot() if any(slab["segment_pool_id"])]
    assert slabs and not any(0 <= address(array) - s["address"] < s["total_size"] for s in slabs)
    assert bridges.snapshot().source == "torch"


@pytest.mark.parametrize("name", ["auto", "torch"])
def test_pytorchs_memory_fraction_binds_only_a_pool_that_was_named(name):
    script(
        START
        + f"""
    import torch
    bridges.install({name!r})
    torch.cuda.init()
    torch.cuda.set_per_process_memory_fraction(100 * MIB / bridges.snapshot().card_total_bytes)
    small = allocate("cupy", 30 * MIB)
    assert torch.cuda.memory_allocated() == {name == "torch"} * 30 * MIB
    if {name == "auto"}:
        large = allocate("cupy", 200 * MIB)
        assert bridges.snapshot().live_bytes == 230 * MIB
    else:
        with pytest.raises(bridges.OutOfMemoryError):
            allocate("cupy", 200 * MIB)
    """
    )


@pytest.mark.parametrize("name", ["auto", "torch"])
def test_after_close_blocks_no_longer_come_from_pytorchs_stale_cache(name):
    script(
        START
        + f"""
    import torch
    cuda.current_context()
    bridges.install({name!r})
    torch.cuda.init()
    old = [allocate("numba", MIB // 4) for _ in range(3)]
    del old[0]
    cuda.close()
    new = [allocate("numba", MIB // 4) for _ in range(8)]
    del old
    bridges.trim()
    for value, array in enumerate(new):
        fill(array, value, 4096)
    assert [contents(array, 4096) for array in new] == [{{value}} for value in range(8)]
    now = bridges.snapshot()
    assert now.source != "torch" and "cuda.close()" in now.libraries["torch"].reason
    """
    )


def test_an_array_from_before_pytorch_started_goes_back_to_the_card_as_it_is_freed():
    script(
        START
        + """
    bridges.install(hold_limit="16MiB")
    array = allocate("numba", 200 * MIB)
    allocate("torch", 1)
    assert bridges.snapshot().reserved_bytes == 200 * MIB
    cuda.synchronize()
    del array
    assert bridges.snapshot().reserved_bytes == 0
    """
    )


def test_emptying_pytorchs_cache_also_gives_up_what_we_hold(torch):
    bridges.install()
    address(allocate("numba", 4 * MIB))
    assert bridges.snapshot().held_bytes == 4 * MIB
    torch.cuda.empty_cache()
    assert bridges.snapshot().held_bytes == 0


@pytest.mark.parametrize("pooled", [True, False])
def test_cupy_put_on_pytorch_by_hand_is_taken_over_by_the_torch_pool(torch, pooled):
    def by_hand(nbytes):
        tensor = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
        memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), nbytes, tensor, 0)
        return cupy.cuda.MemoryPointer(memory, 0)

    theirs = cupy.cuda.MemoryPool(by_hand).malloc if pooled else by_hand
    if pooled and FAKE:
        theirs.__self__.allocator = by_hand  # The real one has it in a field.
    cupy.cuda.set_allocator(theirs)
    with pytest.raises(RuntimeError, match=r'Use install\("torch"\)'):
        bridges.install("driver")
    bridges.install("torch")
    array = allocate("cupy", MIB)
    assert list(bridges.current_pool().allocations) == [address(array)]
    bridges.uninstall()
    assert cupy.cuda.get_allocator() == theirs


def test_the_torch_pool_names_the_remedy_for_another_backend():
    script(
        """
        import pytest, bridges
        with pytest.raises(RuntimeError, match='cudaMallocAsync.*install."driver".'):
            bridges.install("torch")
        assert bridges.current_pool() is None
        """,
        PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync",
    )


def test_if_routing_cannot_be_seen_auto_does_not_move():
    script(
        START
        + """
    import torch
    del torch._C._cuda_endAllocateToPool
    bridges.install()
    torch.cuda.init()
    now = bridges.snapshot()
    assert now.source == "cupy" and "_cuda_endAllocateToPool" in now.libraries["torch"].reason
    """
    )


@pytest.mark.alone
@pytest.mark.parametrize("pieces", [1, 512])
@pytest.mark.parametrize("started", ["first", "later"])
def test_libraries_take_turns_with_60_percent_of_the_card(started, pieces):
    script(
        START
        + f"""
    import itertools, rmm, torch
    if {started == "first"}:
        torch.cuda.init()
    bridges.install()
    nbytes = int(bridges.snapshot().card_total_bytes * 0.6) >> 20 << 20
    orders = itertools.permutations(["numba", "cupy", "rmm", "torch"])
    turns = ["numba", "torch", "numba", "cupy", "torch", "cupy", "rmm", "torch", "rmm", "numba"]
    turns += [name for order in orders for name in order] * {pieces == 1}
    for number, library in enumerate(turns):
        count = {pieces} if number % 2 == 0 else 1
        arrays = [allocate(library, nbytes // count) for _ in range(count)]
        bridges.memory.memset_async(address(arrays[-1]), 1, 4096)
        del arrays
    """
    )


def test_numbas_environment_variable_can_name_the_torch_pool():
    code = START + "    allocate('numba', MIB); assert bridges.snapshot().pool == 'torch'"
    script(code, NUMBA_CUDA_MEMORY_MANAGER="bridges.torch_pool")
