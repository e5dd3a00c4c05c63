"""CuPy's `MemoryHook`s see what they would see on CuPy's own pool."""

import sys
import threading

import cupy
from cupy.cuda.memory_hooks import LineProfileHook

import bridges
from bridges._arrays.cupy_memory import SharedMemory
from tests.support import MIB, allocate


class Notes(cupy.cuda.MemoryHook):
    def __init__(self):
        self.calls = []

    def malloc_preprocess(self, device_id, size, mem_size):
        self.calls.append(("asked", size, mem_size))

    def malloc_postprocess(self, device_id, size, mem_size, mem_ptr, pmem_id):
        self.calls.append(("made", mem_size, mem_ptr, pmem_id))

    def free_postprocess(self, device_id, mem_size, mem_ptr, pmem_id):
        self.calls.append(("freed", mem_size, mem_ptr, pmem_id))


def test_each_array_is_reported_once_and_nothing_else_is(pool):
    earlier = allocate("cupy", 8)
    with Notes() as hook:
        for number in range(300):
            allocate("cupy", 1000 + number)
            allocate("numba", MIB)
        thread = threading.Thread(target=allocate, args=("cupy", 8))
        thread.start()
        thread.join()
        bridges.trim()
        del earlier
    allocate("cupy", 8)
    asked, made, freed = (hook.calls[start:900:3] for start in range(3))
    assert asked == [("asked", size, size + -size % 512) for size in range(1000, 1300)]
    assert [call[1:] for call in made] == [call[1:] for call in freed] and len(hook.calls) == 901
    assert (made[0][0], freed[0][0], hook.calls[-1][:2]) == ("made", "freed", ("freed", 512))
    assert not hasattr(SharedMemory, "__del__")


def test_the_line_profiler_works(capsys):
    bridges.install()
    with LineProfileHook() as hook:
        allocate("cupy", 3 * MIB)
    hook.print_report(sys.stdout)
    assert capsys.readouterr().out.startswith("_root (3.00MB")
