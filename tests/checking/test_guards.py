"""In the checking mode, a write outside an array or after its free is reported."""

import inspect
import re
import time

import cupy
import numpy as np
import pytest

import bridges
from bridges._checking import patterns, scan
from bridges._checking.guards import GuardsOfLaunch
from bridges._cuda import memory
from bridges._cuda.context import gpus
from tests.cli.test_cli import command
from tests.pool.test_captures import bare_capture
from tests.pool.test_streams import loose
from tests.support import ACTIVATE, LIBRARIES, MIB, POOLS, address, allocate, launch, run, script


def poke(ptr, nbytes=1):
    """A write that we are not told of, as a C library would make."""
    memory.fill(ptr, 0, nbytes, 1)
    gpus[0].synchronize(1)


def here():
    return f"test_guards.py:{inspect.currentframe().f_back.f_lineno}"


@pytest.fixture(params=POOLS)
def checking(request):
    return bridges.install(request.param, check=True)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("offset", "side"), [(1001, "past the end"), (-1, "before the start")])
def test_one_byte_outside_is_found_once(checking, library, offset, side):
    array = allocate(library, 1001)
    assert address(array) % 256 == 0
    poke(address(array), 1001)
    bridges.check()
    poke(address(array) + offset)
    message = f"{side} of the .* array of 1,001 bytes from .*py:.*, at byte {offset:,}"
    with pytest.raises(bridges.CheckError, match=message):
        bridges.check()
    del array
    bridges.check()


def test_a_free_does_not_raise_but_the_next_allocation_does(checking):
    array, line = cupy.ndarray(100, "u1"), here()
    poke(array.data.ptr + 400)
    del array
    with pytest.raises(
        bridges.CheckError, match=f"cupy array of 100 bytes from .*{line}, at byte 4"
    ):
        cupy.ndarray(100, "u1")
    cupy.ndarray(100, "u1")
    assert not checking.allocations


@pytest.mark.parametrize("ending", ["check", "trim", "churn"])
def test_a_write_after_the_free_gives_both_lines(checking, ending):
    array, made = cupy.ndarray(5 * MIB, "u1"), here()
    ptr = array.data.ptr
    array, freed = None, here()
    poke(ptr + 5 * MIB - 1)
    with pytest.raises(bridges.CheckError, match=f"{made}, at byte 5,242,879, after .*{freed}"):
        if ending == "trim":
            bridges.trim()
        for _ in range({"check": 0, "trim": 1, "churn": 1100}[ending]):
            cupy.ndarray(1, "u1")
        assert ending == "check"
        bridges.check()
    bridges.check()


def test_new_memory_is_nan_also_where_it_has_had_values(checking, cuda):
    for dtype in ("f2", "f4", "f8", "c16"):
        assert np.isnan(cuda.device_array(333, dtype).copy_to_host()).all()
        cuda.to_device(np.ones(333, dtype))
        bridges.trim()
    assert set(cuda.device_array(9, "i4").copy_to_host()) == {0x7FF57FF5}


def test_the_figures_and_the_limit_are_as_without_it(checking):
    bridges.install(limit="128MiB")
    for _ in range(20):
        allocate("cupy", MIB), allocate("rmm", 3 * MIB)
    kept = allocate("numba", 100 * MIB)
    assert bridges.snapshot().live_bytes == cupy.get_default_memory_pool().used_bytes() == kept.size
    del kept
    bridges.trim()
    assert not bridges.snapshot().reserved_bytes


def test_arrays_stay_valid_as_it_is_turned_on_and_off():
    bridges.install()
    before = [allocate("cupy", 1000) for _ in range(100)][:1]
    bridges.install(check=True)
    during = allocate("cupy", 1024)
    bridges.install(check=False)
    after = allocate("cupy", 1000)
    poke(address(during) + 1024)
    del before, during, after
    bridges.trim()
    with pytest.raises(bridges.CheckError, match="1,024 bytes"):
        bridges.check()
    assert not bridges.snapshot().reserved_bytes


def test_a_launch_is_blamed_only_for_what_it_did(fake, cuda, monkeypatch):
    bridges.install(check=True)
    array = allocate("numba", 64)
    poke(address(array) + 64)
    with pytest.raises(bridges.CheckError, match="^Something wrote past"):
        launch(fake, array)
    queue = fake.run
    monkeypatch.setattr(fake, "run", lambda *args: poke(address(array) - 8) or queue(*args))
    with pytest.raises(bridges.CheckError, match="^The kernel <lambda> wrote before"):
        launch(fake, array)


def test_a_block_is_not_filled_under_a_kernel_or_while_a_graph_has_it(checking, fake, cuda):
    array = allocate("cupy", 64)
    work = fake.run(address(array), 64, fake.new_stream(non_blocking=True))
    del array
    assert work.done
    array = cuda.to_device(np.ones(64, np.uint8))
    ptr, host = address(array), np.empty(64, np.uint8)
    with bridges.capture() as graph:
        del array
        allocate("cupy", 64)
    graph.launch()
    memory.copy(host.ctypes.data, ptr, 64, 1)
    assert host.all() and set(host) == {1}


BUG = f"""{ACTIVATE}
import cupy
from tests.checking.test_guards import poke
def test_bug():
    global array
    array = cupy.ndarray(10, "u1")
    poke(array.data.ptr + 10)
def test_next():
    cupy.ndarray(10, "u1")
if __name__ == "__main__":
    test_bug()
"""


def test_the_end_of_a_run_of_a_test_and_of_a_process_is_checked(tmp_path):
    (tmp_path / "test_bug.py").write_text(BUG)
    done = command("run", "--check", "-mtest_bug", cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.count("past the end") == 1
    done = run("-m", "pytest", "--gpu-check", "test_bug.py", cwd=tmp_path)
    assert "FAILED test_bug.py::test_bug" in done.stdout and "1 failed, 1 passed" in done.stdout
    done = run("test_bug.py", cwd=tmp_path, env={"BRIDGES_POOL": "auto", "BRIDGES_CHECK": "True"})
    assert done.stderr.startswith("bridges: CheckError: Something wrote past the end")


def test_the_end_of_a_cell_is_checked():
    script("""
        from IPython import InteractiveShell
        from IPython.utils.capture import capture_output
        shell = InteractiveShell.instance()
        shell.run_cell("import bridges, cupy; from tests.checking.test_guards import poke")
        shell.run_cell("pool = bridges.install(check=True)")
        with capture_output() as output:
            shell.run_cell("array = cupy.ndarray(10, 'u1'); poke(array.data.ptr + 10)")
        assert "past the end" in output.stderr and "line 1" in output.stderr
    """)


def test_under_compute_sanitizer_each_array_is_an_exact_allocation_of_its_own():
    script(
        """
        import bridges, cupy, rmm, torch
        from bridges._cuda.memory import locate, slab_around
        from tests.support import LIBRARIES, address, allocate
        torch.cuda.init()
        bridges.install()
        for library in LIBRARIES:
            array = allocate(library, 1001)
            ptr = address(array)
            assert slab_around(ptr) == (ptr, 1001)
            del array
            assert locate(ptr) is None
        assert "compute-sanitizer" in repr(bridges.snapshot())
        """,
        NV_SANITIZER_INJECTION_PORT_BASE="49152",
    )


def test_a_plain_install_in_the_script_keeps_the_pool_that_the_run_named(tmp_path):
    program = "import bridges; bridges.install(); import cupy; print(bridges.snapshot().source)"
    (tmp_path / "job.py").write_text(f"{ACTIVATE}\n{program}")
    assert command("run", "--pool", "direct", "job.py", cwd=tmp_path).stdout == "direct\n"


def test_the_kernel_that_scans_guards_assembles():
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(1, ["-arch=sm_75"])
    nvjitlink.add_data(linker, nvjitlink.InputType.PTX, scan.PTX.encode(), len(scan.PTX), "scan")
    nvjitlink.complete(linker)
    assert nvjitlink.get_linked_cubin_size(linker)


def test_a_kernel_is_named_for_a_tensors_block_beside_one_that_was_damaged(fake, cuda, monkeypatch):
    bridges.install(check=True)
    kernel, queue = cuda.jit(lambda first, second: None)[1, 1], fake.run
    damaged, array = allocate("numba", 32), allocate("numba", 64)
    tensor = bridges.to_torch(array)
    kernel(damaged, tensor), kernel(damaged, tensor)
    poke(address(damaged) + 32)
    monkeypatch.setattr(fake, "run", lambda *args: poke(address(array) + 64) or queue(*args))
    with pytest.raises(bridges.CheckError) as caught:
        kernel(damaged, tensor)
    assert re.search("Something .* 32 bytes", str(caught.value))
    assert re.search("The kernel <lambda> .* 64 bytes", str(caught.value))


def test_any_number_of_blocks_can_be_scanned():
    pool = bridges.install(check=True)
    blocks = [pool.allocate(8) for _ in range(1100)]
    with gpus[0].working():
        guards = GuardsOfLaunch(blocks, gpus[0], 1)
        poke(blocks[-1].ptr + 8)
        guards.finish("last")
    with pytest.raises(bridges.CheckError, match="^The kernel last wrote past"):
        bridges.check()
    for block in blocks:
        block.release()


@pytest.mark.gpu
def test_a_real_kernel_is_named_in_its_first_launch_and_in_later_ones(cuda):
    bridges.install(check=True)

    @cuda.jit
    def put(values, i):
        values[i] = 1

    too_long = cupy.lib.stride_tricks.as_strided(cupy.zeros(16, "f4"), (17,), (4,))
    for _ in range(3):
        with pytest.raises(bridges.CheckError, match="^The kernel put wrote past .* at byte 64"):
            put[1, 1](too_long, 16)
        put[1, 1](too_long, 15)


def test_a_launch_that_forks_a_capture_does_not_break_it(fake, cuda):
    bridges.install(check=True)
    kernel, main, side = cuda.jit(lambda values: None), loose(), loose()
    kernel[1, 1](array := allocate("cupy", MIB))
    with main:
        main.begin_capture()
        kernel[1, 1, cuda.external_stream(side.ptr)](array)
        main.end_capture()
    bridges.check()


def test_a_launch_with_a_tensor_can_be_captured_on_another_stream(fake, cuda):
    bridges.install(check=True)
    handle, tensor = fake.new_stream(non_blocking=True), allocate("torch", MIB)
    kernel = cuda.jit(lambda values: None)[1, 1, cuda.external_stream(handle)]
    kernel(tensor)
    fake.finish()
    with bare_capture(fake, handle) as graphs:
        kernel(tensor)
    fake.cuGraphDestroy(graphs[0])


@pytest.mark.parametrize("step", ["changes", "fill"])
def test_ctrl_c_in_a_free_loses_neither_the_block_nor_its_fault(fake, monkeypatch, step):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    pool = bridges.install("cupy", check=True)
    block = pool.allocate(MIB)
    poke(block.ptr + MIB)
    monkeypatch.setattr(patterns, step, interrupt)
    with pytest.raises(KeyboardInterrupt):
        block.release()
        time.sleep(0)  # A free never raises, so the interrupt comes just after it.
    pool.trim()
    assert pool.snapshot().reserved_bytes == 0
    with pytest.raises(bridges.CheckError, match="past the end"):
        bridges.check()
    bridges.check()


def test_guarded_blocks_are_not_tracked_as_tensors():
    bridges.install("torch", check=True)
    with bridges.track() as before:
        pass  # Other tests leave tensors behind, such as the workspace of cuBLAS.
    earlier, _ = allocate("cupy", MIB), allocate("cupy", 2 * MIB).size
    with bridges.track() as t:
        allocate("numba", MIB)
    assert t.peak_bytes - before.peak_bytes == earlier.size + MIB
