"""`Snapshot.card`: every used byte of the card has a name, and only one."""

import contextlib
import os
import pickle
import subprocess
import sys

import cupy
import pytest
import rmm

import bridges
from bridges._pool import card
from tests.support import MIB, NUMBA, allocate, on_device, script

SIZE = 64 * MIB


def parts():
    now = bridges.snapshot()
    assert sum(part.nbytes for part in now.card) == now.card_total_bytes - now.card_free_bytes
    assert pickle.loads(pickle.dumps(now)).card == now.card
    return {part.name: part.nbytes for part in now.card}


def moved(before):
    after = parts()
    changes = {name: after.get(name, 0) - before.get(name, 0) for name in {*before, *after}}
    return {name: nbytes for name, nbytes in changes.items() if nbytes}


@contextlib.contextmanager
def neighbour(fake, pid, nbytes):
    ptr, fake.neighbours[pid] = fake.allocate(nbytes), nbytes
    try:
        yield
    finally:
        fake.free(ptr)
        del fake.neighbours[pid]


def test_what_is_planted_moves_its_own_part_alone(fake, pool):
    others, kept = cupy.cuda.MemoryPool(), []
    default = cupy.get_default_memory_pool()
    for name, plant in {
        "live: numba": lambda: allocate("numba", SIZE),
        "live: cupy": lambda: allocate("cupy", SIZE),
        "live: rmm": lambda: allocate("rmm", SIZE),
        "PyTorch's tensors": lambda: allocate("torch", SIZE),
        "CuPy's arrays outside the pool": lambda: default.malloc(SIZE),
        "rest of this process: context, code and unknown": lambda: others.malloc(SIZE),
    }.items():
        before = parts()
        kept.append(plant())
        changes = moved(before)
        if isinstance(pool, bridges.RmmPool):  # It doubles.
            changes.pop("idle in the pool", None)
        assert changes == {name: SIZE}


def test_freed_memory_moves_from_live_to_held_to_idle(fake, caching_pool):
    array = allocate("numba", 4 * MIB)
    before = parts()
    del array
    assert moved(before) == {"live: numba": -4 * MIB, "held": 4 * MIB}
    on_device(caching_pool).drain()
    assert moved(before) == {"live: numba": -4 * MIB, "idle in the pool": 4 * MIB}


@pytest.mark.parametrize("name", ["auto", "direct"])
def test_a_dropped_tensor_moves_to_pytorchs_cache(fake, name):
    bridges.install(name)
    tensor = allocate("torch", SIZE)
    before = parts()
    del tensor
    assert moved(before) == {"PyTorch's tensors": -SIZE, "PyTorch's cache": SIZE}


def test_arrays_of_an_earlier_pool_count_once(fake, pool):
    array = allocate("numba", SIZE)
    before = parts()
    for name in ("cupy", "torch", "driver"):
        bridges.uninstall()
        bridges.install(name)
        assert moved(before) == {} and before["live: numba"] == array.nbytes


def test_a_pool_of_rmms_that_is_left_out_is_named(fake):
    rmm.reinitialize(pool_allocator=True)
    bridges.install("direct", libraries=[NUMBA])
    before, buffer = parts(), allocate("rmm", SIZE)
    assert moved(before) == {"RMM's memory outside the pool": buffer.size}


def test_another_process_is_named_without_its_arguments(fake, tmp_path):
    bridges.install("cupy")
    array, program = allocate("cupy", MIB), tmp_path / "<b>\x1b[2J"
    program.symlink_to(sys.executable)
    command = [program, "-c", "print(flush=True); input()", "--token=secret"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        before = parts()
        with neighbour(fake, other.pid, 1800 * MIB):
            assert moved(before) == {f"process {other.pid} ({program.name})": 1800 * MIB}
            with pytest.raises(MemoryError, match=f"The most is in process {other.pid}") as caught:
                allocate("cupy", 400 * array.nbytes)
            now = bridges.snapshot()
        other.communicate(b"\n")
    for shown in (str(now), str(caught.value)):
        assert "<b>\\x1b[2J" in shown and "\x1b" not in shown and "secret" not in shown
    assert "&lt;b&gt;" in now._repr_html_() and "<b>" not in now._repr_html_()


@pytest.mark.parametrize("own_pid", [4_000_000, "no NVML"])
def test_where_processes_cannot_be_told_apart_there_is_one_remainder(fake, own_pid, monkeypatch):
    bridges.install("cupy")
    array = allocate("cupy", MIB)
    parts()
    monkeypatch.setattr(fake, "own_pid", own_pid)
    monkeypatch.setattr(card, "_listed", {})
    before = parts()
    with neighbour(fake, os.getppid(), SIZE):
        assert moved(before) == {"this process's context and code, and other processes": SIZE}
    assert before["live: cupy"] == array.nbytes


def test_snapshots_in_a_loop_seldom_ask_for_the_processes(fake):
    bridges.install("cupy")
    arrays = [(allocate("cupy", MIB), bridges.snapshot()) for _ in range(50)]
    assert fake.calls["nvml"] < len(arrays) // 5


def test_reading_it_starts_neither_pytorch_nor_jax():
    script("""
        import bridges, jax, torch
        bridges.install()
        now = bridges.snapshot()
        assert sum(part.nbytes for part in now.card) == now.card_total_bytes - now.card_free_bytes
        assert not torch.cuda.is_initialized() and not jax._src.xla_bridge._backends
    """)


PLANT = """
    import subprocess, sys, time, bridges
    bridges.install({name!r})
    import cupy, jax.numpy as jnp, numpy as np, rmm, torch
    from numba import cuda
    GIB, kept = 1 << 30, []
    code = "import cupy\\nfor n in (1, 1 << 27): a = cupy.empty(n); print(); input()"
    other = subprocess.Popen([sys.executable, "-uc", code], stdin=-1, stdout=-1, bufsize=0)

    def tell_the_other():
        other.stdin.write(b"\\n")
        other.stdout.readline()

    def parts():
        now = bridges.snapshot()
        assert sum(p.nbytes for p in now.card) == now.card_total_bytes - now.card_free_bytes
        return {{part.name: part.nbytes for part in now.card}}

    plants = {{
        "PyTorch's tensors": lambda n: torch.empty(n, dtype=torch.uint8, device="cuda"),
        "live: cupy": lambda n: cupy.empty(n, "u1"),
        "live: numba": lambda n: cuda.device_array(n, "u1"),
        "live: rmm": lambda n: {rmm},
        "JAX": lambda n: jnp.zeros(n // 4, "f4").block_until_ready(),
        "CuPy's arrays outside the pool": cupy.get_default_memory_pool().malloc,
    }}
    kept += [plant(4096) for plant in plants.values()]
    other.stdout.readline()
    plants[f"process {{other.pid}} ("] = lambda n: tell_the_other()
    for name, plant in plants.items():
        before = parts()
        kept.append(plant(GIB))
        after = parts()
        changes = {{part: after.get(part, 0) - before.get(part, 0) for part in {{*before, *after}}}}
        print(name, {{part: change / 2**20 for part, change in changes.items() if change}})
        for part, change in changes.items():
            assert abs(change - GIB * part.startswith(name)) < 64 << 20, (name, before, after)
        assert any(part.startswith(name) for part in after), (name, after)
    other.communicate(b"\\n")
    print(bridges.snapshot())
"""


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize("name", ["auto", "driver"])
def test_a_gigabyte_in_each_library_and_in_a_neighbour(name):
    print(script(PLANT.format(name=name, rmm="rmm.DeviceBuffer(size=n)")))


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.cudf
def test_the_same_with_cudf():
    column = "(cudf := __import__('cudf')).Series(np.int8(1), index=cudf.RangeIndex(n), dtype='i1')"
    print(script(PLANT.format(name="auto", rmm=column)))


@pytest.mark.gpu
@pytest.mark.alone
def test_graphs_and_the_heap_have_parts_of_their_own():
    script("""
        import bridges, cupy, numpy as np
        import numba.cuda as cuda  # also under --mlir, whose kernels cannot call np.ones
        bridges.install()
        parts = lambda: {p.name.split()[0]: p.nbytes >> 20 for p in bridges.snapshot().card}
        cupy.ones(1).sum()
        before = parts()
        bridges.nrt.enable("1GiB")
        @cuda.jit
        def kernel(out):
            out[0] = np.ones(out.size).size
        kernel[1, 1](cuda.device_array(1))
        with bridges.capture(pool=bridges.graphs.GraphPool()) as graph:
            bridges.device_array(1 << 30, "u1")
        graph.launch()
        cuda.synchronize()
        after = parts()
        assert after["heap"] == 1024 <= after["memory"], after
        assert abs(after["rest"] - before["rest"]) < 256, (before, after)
    """)


def test_the_remedy_is_for_what_holds_the_most_together(fake):
    bridges.install("cupy")
    arrays = [allocate(library, 450 * MIB) for library in ("cupy", "numba", "rmm")]
    with neighbour(fake, 77, 500 * MIB), pytest.raises(MemoryError, match="1.3 GiB.: drop the"):
        allocate("cupy", 600 * MIB)
    arrays[:], fake.own_pid = [allocate("cupy", 2 * MIB)], 4_000_000
    bridges.trim()
    try:
        with neighbour(fake, 77, 1800 * MIB), pytest.raises(MemoryError, match="in nvidia-smi"):
            allocate("cupy", 600 * MIB)
    finally:
        fake.own_pid = None


def test_a_library_that_allocates_by_itself_is_named_with_the_way_to_share(fake, monkeypatch):
    bridges.install()
    assert "XGBoost" not in bridges.snapshot().libraries
    monkeypatch.setitem(sys.modules, "xgboost", sys)
    ptr = fake.allocate(SIZE)
    now = bridges.snapshot()
    fake.free(ptr)
    assert any("XGBoost" in part.name and part.nbytes >= SIZE for part in now.card)
    assert "use_cuda_async_pool" in str(now)
