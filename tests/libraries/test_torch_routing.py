"""We stay out of PyTorch's allocator whenever a call there would break someone's capture."""

import pytest

from tests.support import script


@pytest.mark.parametrize("non_blocking", [False, True])
def test_an_allocation_does_not_break_a_capture_by_the_bare_driver(non_blocking):
    script(f"""
        import bridges, cupy, torch
        from cuda.bindings import driver
        from tests.support import MIB, address, allocate
        tensor = allocate("torch", MIB)
        bridges.install()
        allocate("cupy", MIB)
        stream = cupy.cuda.Stream(non_blocking={non_blocking})
        fake.run(address(tensor), MIB, 0) if fake else torch.cuda._sleep(10**8)
        with stream:
            relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            driver.cuStreamBeginCapture(stream.ptr, relaxed)
            array = allocate("cupy", 3 * MIB)
            assert not driver.cuStreamEndCapture(stream.ptr)[0]
    """)


@pytest.mark.fake
def test_another_thread_cannot_empty_the_cache_as_routing_begins():
    script("""
        import threading, bridges, cupy, torch
        from tests.support import MIB, allocate
        memory = torch.cuda.memory
        begin = memory._cuda_beginAllocateCurrentThreadToPool
        def begin_and_switch_threads(*arguments):
            begin(*arguments)
            thread = threading.Thread(target=cupy.get_default_memory_pool().free_all_blocks)
            thread.start()
            thread.join()
        memory._cuda_beginAllocateCurrentThreadToPool = begin_and_switch_threads
        torch.cuda.init()
        bridges.install()
        allocate("cupy", MIB)
        with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
            assert bridges.snapshot().source == "cupy"
    """)
