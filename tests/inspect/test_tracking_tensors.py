"""`track()` counts PyTorch's tensors, and leaves PyTorch's own records as they were."""

import importlib
import inspect
import threading

import pytest

import bridges
from bridges._cuda import memory
from bridges._libraries.torch import history
from tests.support import MIB, allocate, script


@pytest.fixture
def torch():
    return importlib.import_module("torch")


def new(torch, mebibytes):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device="cuda")


def growth(tracker):
    return tracker.peak_bytes - sum(g.nbytes for g in tracker.peak_lines if g.line is None)


@pytest.mark.parametrize("name", ["auto", "torch", "cupy", "direct"])
def test_the_peak_and_the_timeline_have_both_kinds(torch, name):
    bridges.install(name)
    earlier = new(torch, 8)
    with bridges.track() as tracker:
        both = allocate("cupy", 64 * MIB), new(torch, 64)
        del both
        new(torch, 100)
        allocate("numba", 100 * MIB)
        kept = new(torch, 2)
    assert growth(tracker) == 128 * MIB <= tracker.peak_bytes - earlier.shape[0]
    lines = {group.library: group.line for group in tracker.peak_lines if group.line}
    assert lines["torch"].endswith(f"tensors.py:{inspect.getsourcelines(new)[1] + 1}")
    assert [(g.library, g.nbytes) for g in tracker.survivors] == [("torch", kept.shape[0])]
    tensors = [sample.live_bytes.get("torch", 0) for sample in tracker.timeline]
    assert max(tensors) - tensors[0] == 100 * MIB
    assert not torch._C._cuda_isHistoryEnabled()


def test_trackers_nest_and_are_read_while_they_run(torch):
    bridges.install()
    with bridges.track() as outer:
        first = new(torch, 4)
        assert growth(outer) == 4 * MIB
        with bridges.track() as inner:
            del first
            thread = threading.Thread(target=new, args=(torch, 2))
            thread.start()
            thread.join()
        new(torch, 6)
    assert (growth(outer), inner.survivors, outer.survivors) == (6 * MIB, (), ())
    assert inner.peak_bytes == outer.peak_bytes - 2 * MIB


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_history_of_the_users_is_only_read(torch, when):
    def allocations():
        entries = torch.cuda.memory._snapshot()["device_traces"][0]
        return [entry["size"] // MIB for entry in entries if entry["action"] == "alloc"]

    bridges.install()
    try:
        if when == "before":
            torch.cuda.memory._record_memory_history()
        with bridges.track() as tracker:
            kept = [new(torch, 1)]
            if when == "during":
                torch.cuda.memory._record_memory_history()
            for mebibytes in (2, 3):
                kept.append(new(torch, mebibytes))
                assert growth(tracker) == sum(tensor.shape[0] for tensor in kept)
        assert torch._C._cuda_isHistoryEnabled() and allocations() == [1, 2, 3][when == "during" :]
    finally:
        torch.cuda.memory._record_memory_history(None)


def test_pytorch_may_be_imported_and_started_while_tracking():
    script("""
        import bridges, cupy
        bridges.install()
        with bridges.track() as tracker:
            array = cupy.empty(1 << 20, "u1")
            import torch
            torch.empty(3 << 20, dtype=torch.uint8, device="cuda")
            cupy.empty(2 << 20, "u1")
        assert tracker.peak_bytes == 4 << 20, tracker
    """)


@pytest.mark.gpu
def test_its_peak_statistic_is_not_reset_and_a_training_step_is_seen(torch):
    bridges.install()
    new(torch, 512)
    highest = torch.cuda.max_memory_allocated()
    with bridges.track() as tracker:
        weights = torch.ones(8 * MIB, device="cuda", requires_grad=True)
        (weights * 2).exp().sum().backward()
    assert torch.cuda.max_memory_allocated() == highest
    assert 96 * MIB <= growth(tracker) < 130 * MIB
    assert sum(group.nbytes for group in tracker.survivors) == 64 * MIB


@pytest.mark.parametrize("name", ["rmm", "driver"])
def test_lasting_native_allocations_are_added_to_the_tensors(torch, name):
    bridges.install(name).snapshot()
    with bridges.track() as tracker:
        buffer = allocate("rmm", 64 * MIB)
        before = tracker.peak_bytes
        new(torch, 256)
    assert tracker.peak_bytes >= 256 * MIB + buffer.size > before


def test_a_block_on_its_way_from_the_source_or_back_is_not_taken_for_native(monkeypatch):
    def call_beside_a_reading(name, *args):
        if name == "cuMemFreeAsync":
            start_a_reading()
        result = call(name, *args)
        if name == "cuMemAllocFromPoolAsync":
            start_a_reading()
        return result

    def start_a_reading():
        readers.append(threading.Thread(target=history.read))
        readers[-1].start()
        readers[-1].join(0.1)  # It may have to wait for us.

    call, readers = memory.call, []
    bridges.install("driver").snapshot()
    with bridges.track() as tracker, monkeypatch.context() as patch:
        patch.setattr(memory, "call", call_beside_a_reading)
        arrays = [allocate("cupy", MIB) for _ in range(3)]
        allocate("cupy", 8 * MIB)
        allocate("cupy", 2 * MIB)
        for reader in readers:
            reader.join()
    assert len(readers) > len(arrays) and growth(tracker) == 11 * MIB


def test_a_native_allocation_is_not_added_to_a_tensor_that_went_just_before(torch, monkeypatch):
    def snapshot_and_then_swap(*args, **kwargs):
        result = snapshot(*args, **kwargs)
        if tensors:
            tensors.clear()
            buffers.append(allocate("rmm", 64 * MIB))
        return result

    snapshot, buffers = torch.cuda.memory._snapshot, []
    bridges.install("rmm").snapshot()
    with bridges.track() as tracker, monkeypatch.context() as patch:
        tensors = [new(torch, 256)]
        patch.setattr(torch.cuda.memory, "_snapshot", snapshot_and_then_swap)
        history.read()
    assert buffers and growth(tracker) == 256 * MIB


def test_a_reading_that_was_overtaken_hides_no_native_allocation(torch, monkeypatch):
    def read_and_be_overtaken():
        read_tensors()
        if not buffers and threading.current_thread() is threading.main_thread():
            buffers.append(allocate("rmm", 64 * MIB))
            history.read()

    read_tensors, buffers = history._read_tensors, []
    bridges.install("rmm").snapshot()
    with bridges.track() as tracker, monkeypatch.context() as patch:
        patch.setattr(history, "_read_tensors", read_and_be_overtaken)
        history.read()
        new(torch, 256)
    assert tracker.peak_bytes >= 320 * MIB


@pytest.mark.fake
def test_a_reading_that_waits_for_the_pool_holds_up_neither_our_other_threads_nor_the_exit():
    script("""
        import threading, time, bridges, torch
        from bridges._pool.ticker import in_background
        from tests.support import on_device
        pool = on_device(bridges.install("cupy"))
        torch.cuda.init()
        bridges.track().__enter__()
        threading.Thread(target=pool.locked, args=(time.sleep, 1000), daemon=True).start()
        time.sleep(0.5)
        assert in_background.acquire(timeout=20)
    """)


def test_tracking_imports_nothing_of_pytorchs_behind_the_programs_back():
    script("""
        import sys, bridges, torch
        from tests.support import MIB, allocate
        bridges.install()
        with bridges.track() as tracker:
            tensor = allocate("torch", MIB)
            assert tracker.peak_bytes == MIB and "torch._inductor" not in sys.modules
            assert torch._inductor is sys.modules["torch._inductor"]
    """)
