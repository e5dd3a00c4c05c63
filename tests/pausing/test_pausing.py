"""`pause()` and `resume()` on the fake driver, which notes each call that would hang."""

import fcntl
import gc
import itertools
import os
import signal
import threading
import time
from types import SimpleNamespace

import pytest

import bridges
from bridges._base import host
from bridges._cuda import api, processes
from bridges._pausing import room
from tests.fake.hardware import CARD_BYTES
from tests.support import (
    ACTIVATE,
    LIBRARIES,
    MIB,
    allocate,
    contents,
    fill,
    launch,
    run,
    script,
)

pytestmark = pytest.mark.fake


@pytest.fixture(autouse=True)
def _resumed(fake, monkeypatch):
    monkeypatch.setattr(room, "SECONDS_TO_SETTLE", 0.2)
    yield
    fake.neighbours, fake.failure, fake.own_pid = {}, None, None
    bridges.resume()


def test_all_moves_and_comes_back_and_a_second_call_is_harmless(pool, fake, capsys):
    arrays = [allocate(library, 8 * MIB) for library in (*LIBRARIES, "torch")]
    for value, array in enumerate(arrays):
        fill(array, value, 8 * MIB)
    allocate("cupy", 300 * MIB)
    moved = bridges.pause()
    assert moved == fake.bytes_on_host >= 48 * MIB and not bridges.pause()
    assert bridges.resume() == moved and not bridges.resume()
    assert [contents(array, 8 * MIB) for array in arrays] == [{n} for n in range(len(arrays))]
    said = capsys.readouterr().err
    assert "MiB moved to the host" in said and "MiB moved back" in said


def test_idle_memory_does_not_move(fake):
    bridges.install()
    at_first = fake.own_bytes(0) + fake.own_bytes(1)
    allocate("cupy", 300 * MIB), allocate("torch", 200 * MIB)
    assert bridges.pause() <= at_first + MIB


def test_while_paused_frees_snapshots_and_our_threads_need_no_driver(pool, fake, cuda):
    bridges.install(release_after="1ms", process_limit="90%")
    arrays = [allocate(library, 8 * MIB) for library in (*LIBRARIES, "torch")]
    arrays.append(arrays)
    block, ptr = pool.allocate(MIB), bridges.memory.malloc(MIB)
    with bridges.track() as t:
        bridges.pause()
        del arrays
        gc.collect()
        block.release()
        bridges.memory.free(ptr)
        assert bridges.trim() == 0
        time.sleep(0.3)
    assert t.peak_bytes and "paused" in repr(bridges.snapshot())
    assert pool.snapshot(0).live_bytes >= 42 * MIB and api.is_paused
    bridges.resume()
    gc.collect()
    assert not bridges.snapshot().live_bytes


@pytest.mark.parametrize("use", ["numba", "helper", "cupy", "rmm", "launch", "copy", "uninstall"])
def test_a_use_of_the_gpu_resumes_and_says_so(fake, cuda, capsys, use):
    bridges.install()
    array = allocate("numba", 64)
    for _ in range(100):
        launch(fake, array), allocate("cupy", 64)
    bridges.pause()
    uses = {"launch": lambda: launch(fake, array), "copy": array.copy_to_host}
    (uses | {"uninstall": bridges.uninstall}).get(use, lambda: allocate(use, 64))()
    assert not api.is_paused and "Resumed, since" in capsys.readouterr().err


@pytest.mark.parametrize("own_pid", [None, 7])
def test_it_stays_paused_and_whole_until_there_is_room(fake, capsys, own_pid):
    bridges.install()
    fake.own_pid, array = own_pid, allocate("cupy", 500 * MIB)
    moved = bridges.pause()
    assert moved == fake.bytes_on_host
    for others in (CARD_BYTES * 9 // 10, CARD_BYTES - moved - MIB):  # The second leaves no margin.
        fake.neighbours = {4242: others}
        with pytest.raises(RuntimeError, match="GPU 0 has .* free.*process 4242 has.*lost nothing"):
            bridges.resume(timeout=0)
    threading.Timer(0.8, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        bridges.resume()
    assert not fake.calls["cuCheckpointProcessRestore"]
    threading.Timer(0.1, fake.neighbours.clear).start()
    assert bridges.resume("1 min") == moved and array.size
    assert "waiting to resume: GPU 0" in capsys.readouterr().err


def test_it_does_not_resume_beside_a_process_that_is_growing(fake, monkeypatch):
    bridges.install()
    bridges.pause()
    fake.neighbours = {4242: MIB}
    wobble = itertools.cycle([-MIB, MIB])  # A loop that allocates and frees is not growing.
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)

    def grow_for_a_while(seconds):
        clock.now += seconds
        fake.neighbours[4242] += MIB if clock.now < 3 else next(wobble)

    clock.sleep = grow_for_a_while
    monkeypatch.setattr(room, "time", clock)
    with pytest.raises(RuntimeError, match="may still be growing"):
        bridges.resume(timeout=2)
    bridges.resume()
    assert 3 < clock.now < 4


def test_it_waits_for_its_turn_while_another_process_resumes(fake, monkeypatch, tmp_path):
    bridges.install()
    bridges.pause()
    monkeypatch.setattr(room.presence, "DEVICE_FILES", tmp_path)
    with (tmp_path / "nvidiactl").open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(RuntimeError, match="another process is resuming"):
            bridges.resume(timeout=0)
    assert bridges.resume(timeout=0)


def test_resume_can_finish_what_a_failed_pause_could_not_undo(fake):
    bridges.install()
    fake.failure = {"cuCheckpointProcessCheckpoint": 801, "cuCheckpointProcessUnlock": 999}.get
    with pytest.raises(RuntimeError, match="NOT_SUPPORTED"):
        bridges.pause()
    fake.failure = None
    allocate("cupy", MIB)
    assert fake.checkpoint_state == "running"


def test_a_process_that_filled_the_card_can_come_back(fake):
    bridges.install()
    array = allocate("cupy", bridges.snapshot().card_free_bytes - 40 * MIB)
    assert bridges.pause() == bridges.resume(timeout=0) >= array.size


def test_threads_that_all_need_the_gpu_resume_it_once(fake):
    bridges.install()
    bridges.pause()
    threads = [threading.Thread(target=allocate, args=["cupy", MIB]) for _ in range(8)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert fake.calls["cuCheckpointProcessRestore"] == 1


def refused(fake, cause):
    with pytest.raises(RuntimeError, match=cause):
        bridges.pause()
    assert fake.checkpoint_state == "running" and not api.is_paused
    allocate("cupy", MIB)


def test_it_refuses_an_old_driver_a_capture_and_what_the_driver_refuses(fake):
    bridges.install()
    fake.version = 12040
    refused(fake, "older than 570")
    fake.version = 13000
    with bridges.capture():
        refused(fake, "being captured")
    for step in ("GetState", "Lock", "Checkpoint"):
        fake.failure = {f"cuCheckpointProcess{step}": 800}.get
        refused(fake, "CUDA_ERROR_NOT_PERMITTED")


def test_it_refuses_a_process_group(fake, monkeypatch):
    group = SimpleNamespace(is_available=lambda: True, is_initialized=lambda: True)
    monkeypatch.setitem(os.sys.modules, "torch.distributed", group)
    bridges.install()
    refused(fake, "destroy_process_group")


def test_it_refuses_managed_memory(fake, monkeypatch):
    bridges.install()
    ptr = int(api.call("cuMemAllocManaged", 512, 1))
    page = host.Mapping(ptr - 1024, ptr + 1024, False, "nvidia-uvm")
    monkeypatch.setattr(host, "mappings", lambda: [page])
    refused(fake, "managed memory")
    api.call("cuMemFree", ptr)
    assert bridges.pause()


def test_it_refuses_memory_that_is_shared_for_as_long_as_it_is():
    script("""
        import bridges, pytest, sys
        from cuda.bindings import driver
        from numba import cuda
        sys.stderr = sys.stdout
        bridges.install()
        array = cuda.device_array(100)
        array.get_ipc_handle()
        with pytest.raises(RuntimeError, match="another process"):
            bridges.pause()
        del array
        bridges.trim()
        at_the_same_address = cuda.device_array(100)
        _, ptr = driver.cuIpcOpenMemHandle(driver.CUipcMemHandle(), 1)
        with pytest.raises(RuntimeError, match="another process"):
            bridges.pause()
        driver.cuIpcCloseMemHandle(ptr)
        assert bridges.pause()
    """)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": 900, "job/memory.current": 700}),
        (
            "4:memory:/job",
            {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 700},
        ),
    ],
)
def test_it_refuses_what_would_pass_the_limit_of_a_cgroup(fake, monkeypatch, tmp_path, line, files):
    texts = {f"cgroup/{name}": str(size * MIB) for name, size in files.items()}
    texts |= {"cgroup/job/step/memory.max": "max", "proc/self/maps": ""}
    texts |= {"proc/self/cgroup": f"5:cpu:/\n{line}", "proc/meminfo": "MemAvailable: 99000000 kB"}
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "PROC", tmp_path / "proc")
    monkeypatch.setattr(host, "CGROUPS", tmp_path / "cgroup")
    bridges.install()
    refused(fake, "would not fit in the 200.0 MiB")


def test_a_library_that_waits_in_the_driver_resumes_it_and_a_sleep_does_not():
    """A call through ctypes stands in for one that the driver holds up."""
    script("""
        import _thread, bridges, ctypes, cupy, sys, threading, time
        from bridges._base import host
        from bridges._cuda import api
        from bridges._pausing import stillness
        sys.stderr = sys.stdout
        bridges.install()
        array, libc = cupy.ndarray(10), ctypes.CDLL(None)
        stillness.DRIVERS_FILES = ("libffi", "_ctypes")
        bridges.pause()
        time.sleep(0.6), threading.Event().wait(0.6)
        assert api.is_paused
        assert any(libc.sleep(1) or not api.is_paused for _ in range(60))
        bridges.pause()
        _thread.start_new_thread(libc.sleep, (60,))  # `threading` does not know this one.
        assert any(time.sleep(0.1) or not api.is_paused for _ in range(600))
    """)


@pytest.mark.parametrize("way", [[], ["-m", "bridges", "run", "--check"]])
def test_exit_works_on_a_full_card_and_keeps_its_status(tmp_path, way):
    (tmp_path / "job.py").write_text(f"""{ACTIVATE}; tests.fake.add_packages()
import atexit, bridges, ctypes, cupy, jax, rmm, sys, torch
from tests.support import LIBRARIES, allocate
atexit.register(print, "from Python")
bridges.install(release_after=1)
arrays = [allocate(name, 4096) for name in (*LIBRARIES, "torch", "jax")]
bridges.pause()
fake.neighbours = {{1: 2 << 30}}
ctypes.CDLL(None).printf(b"from C")
sys.exit(3)
""")
    done = run(*way, "job.py", cwd=tmp_path, timeout=100)
    assert done.returncode == 3 and "from Python" in done.stdout and "from C" in done.stdout
    assert not any(word in done.stderr for word in ("for good", "Traceback", "Resumed"))


def test_an_exit_handler_that_needs_the_gpu_gets_it():
    said = script("""
        import atexit, bridges, cupy, sys
        sys.stderr = sys.stdout
        bridges.install()
        atexit.register(lambda: print(cupy.ndarray(77).size))
        array = cupy.ndarray(10)
        bridges.pause()
    """)
    assert said.endswith("moved back.\n77\n")


def test_in_ipython_the_next_ordinary_cell_resumes():
    script("""
        import _thread, sys, threading
        from IPython import InteractiveShell
        from bridges._cuda import api
        sys.stderr = sys.stdout
        shell = InteractiveShell.instance()
        def is_paused_after(cell):
            shell.run_cell(cell).raise_error()
            return api.is_paused
        assert not is_paused_after("%load_ext bridges\\nimport bridges, cupy; a = cupy.ndarray(9)")
        assert all(map(is_paused_after, ["%gpumem pause", "# Well?\\n\\n%gpumem", "%gpumem free"]))
        assert not is_paused_after("1 + 1")
        assert is_paused_after("bridges.pause()")
        fake.neighbours = {1: 2 << 30}
        for cell in ("bridges.resume(timeout=0.1)", "%gpumem resume 0.1 s"):
            assert "still paused" in str(shell.run_cell(cell).error_in_exec)
        threading.Timer(0.3, _thread.interrupt_main).start()
        cell = "# A comment.\\n\\n" * 40 + "ran = True; trainer.resume()"
        assert "not run" in str(shell.run_cell(cell).error_before_exec)
        assert "ran" not in shell.user_ns
        fake.neighbours = {}
        assert not is_paused_after("%gpumem Resume")
    """)


def test_a_process_that_never_used_a_gpu_has_nothing_to_move():
    script("import bridges, sys; sys.stderr = sys.stdout; assert bridges.pause() == 0")


@pytest.mark.parametrize("timeout", [-1, "soon", True])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises((TypeError, ValueError), match="timeout"):
        bridges.resume(timeout)


def test_another_process_asks_nvml_and_one_that_fails_counts_as_no_nvml(tmp_path, monkeypatch):
    (tmp_path / "pynvml.py").write_text("""if True:
        import os, types
        NVMLError, nvmlInit, nvmlDeviceGetHandleByUUID = KeyError, int, int
        nvmlDeviceGetMemoryInfo = lambda card: types.SimpleNamespace(free=card)
        nvmlDeviceGetGraphicsRunningProcesses = lambda card: []
        def nvmlDeviceGetComputeRunningProcesses(card):
            return [types.SimpleNamespace(pid=os.getppid(), usedGpuMemory=5)]
    """)
    monkeypatch.syspath_prepend(tmp_path)
    assert processes.look_from_outside.real("7") == [7, [[os.getpid(), 5]]]
    assert processes.look_from_outside.real("no number") == (None, [])


def test_one_failed_look_only_delays_and_one_that_must_wait_keeps_no_turn(fake, monkeypatch):
    bridges.install()
    array = allocate("cupy", MIB)
    bridges.pause()
    look, answers = processes.look_from_outside, [(None, [])]
    monkeypatch.setattr(processes, "look_from_outside", lambda it: (answers or [look(it)]).pop())
    fake.neighbours = {1: CARD_BYTES}
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="and we need"):
        patch.setattr(room, "_turn", None)
        bridges.resume(timeout=0.3)
    fake.neighbours = {}
    assert bridges.resume() >= array.size and not answers
