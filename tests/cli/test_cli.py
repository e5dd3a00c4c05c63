"""The `bridges` command."""

import re

import cupy
import pytest

import bridges
from bridges._api import checkup
from tests.support import ACTIVATE, COMPILED, run


def command(*arguments, **options):
    code = f"{ACTIVATE}\nimport runpy; runpy.run_module('bridges', run_name='__main__')"
    return run("-c", code, *arguments, **options)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "beside.py").write_text("SIZE = 3 << 20")
    (tmp_path / "my <b>job.py").write_text(
        "import os, sys, cupy, beside\n"
        "array = cupy.empty(beside.SIZE, 'u1')\n"
        "print(__name__, sys.argv)\n"
        "os.chdir('/')\n"
        "exec(sys.argv[1])\n"
    )
    return tmp_path


def test_run_passes_arguments_and_writes_one_file(folder):
    options = "--pool", "Driver", "--limit", "1 GB", "--report", "out.html"
    done = command("run", *options, "my <b>job.py", "pass", "--limit", "--", "-h", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "__main__ ['my <b>job.py', 'pass', '--limit', '--', '-h']\n"
    assert "driver pool" in done.stderr and "limit 953.7 MiB" in done.stderr
    assert re.search(r"my <b>job.py:2 \| cupy +\| 3.0 MiB", done.stderr)
    page = (folder / "out.html").read_text()
    assert "my &lt;b&gt;job.py:2" in page and "<b>" not in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"]


def test_run_takes_a_module_or_a_package_as_python_does(folder):
    (folder / "jobs").mkdir()
    (folder / "jobs" / "__init__.py").write_text("import cupy; early = cupy.empty(1 << 20, 'u1')")
    (folder / "jobs" / "__main__.py").write_text(
        "import sys; from . import early; print(__name__, sys.argv[1:]); sys.exit(3)"
    )
    done = command("run", "--pool", "cupy", "-m", "jobs", "-m", "--pool", cwd=folder)
    assert (done.returncode, done.stdout) == (3, "__main__ ['-m', '--pool']\n")
    assert "Peak: 1.0 MiB" in done.stderr


@pytest.mark.parametrize(
    ("ending", "code", "message"),
    [("sys.exit(7)", 7, ""), ("sys.exit('why')", 1, "why"), ("1 / 0", 1, "ZeroDivisionError")],
)
def test_run_keeps_the_exit_code(folder, ending, code, message):
    done = command("run", "my <b>job.py", ending, cwd=folder)
    assert done.returncode == code and message in done.stderr and "Peak: 3.0 MiB" in done.stderr
    assert "runpy" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.py"], "no script"),
        (["--limit", "8", "beside.py"], "ambiguous"),
        (["--pool", "best", "beside.py"], "choose from"),
        (["--report", "no/such/out.html", "beside.py"], "folder that exists"),
        (["--report", "beside.py", "my <b>job.py"], "overwrite"),
        (["--report", "/proc/out.html", "my <b>job.py"], "/proc/out.html"),
        (["--report", "x" * 300 + ".html", "my <b>job.py"], "too long"),
        (["-m", "missing.module"], "no module"),
    ],
)
def test_run_refuses_bad_input_before_the_script_starts(folder, arguments, message):
    done = command("run", *arguments, cwd=folder)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr
    assert (folder / "beside.py").read_text() == "SIZE = 3 << 20"


def test_run_stops_a_script_that_would_swallow_its_failure(tmp_path):
    (tmp_path / "job.py").write_text("try: import cupy\nexcept Exception: pass\nprint('ran')")
    done = run("-m", "bridges", "run", "job.py", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stdout) == (1, "") and "Traceback" not in done.stderr
    assert re.match("bridges run: .*NVIDIA driver", done.stderr)


def test_run_asks_for_the_pools_package_first(folder):
    code = "import sys; sys.modules['rmm'] = None; import bridges.__main__ as m; exit(m.main())"
    done = run("-c", code, "run", "--pool", "RMM", "beside.py", cwd=folder)
    assert done.returncode == 2 and "pip install rmm-cu13" in done.stderr


def test_run_starts_cuda_late_and_waits_for_threads(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, threading, time, cupy\n"
        "assert not sys.modules['bridges._cuda.api'].is_started()\n"
        "threading.Thread(target=lambda: (time.sleep(0.3), cupy.empty(1 << 20, 'u1'))).start()\n"
        "sys.stdout.close()\n"
    )
    done = command("run", "job.py", cwd=tmp_path)
    assert done.returncode == 0 and "Peak: 1.0 MiB" in done.stderr


@pytest.mark.fake
def test_run_keeps_the_exit_code_after_a_kernels_fault(folder):
    fault = "sys.modules['tests.fake'].activate().failure = lambda name: 700; sys.exit(7)"
    done = command("run", "my <b>job.py", fault, cwd=folder)
    assert done.returncode == 7 and "my <b>job.py:2" in done.stderr


@pytest.mark.parametrize("name", ["demo", "doctor", "bench"])
def test_without_a_gpu_commands_say_what_is_missing(name):
    done = run("-m", "bridges", name, env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1 and "NVIDIA driver" in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


GOOD = {"numpy": "2.4.6", "numba-cuda": "0.30.4", "cuda-bindings": "13.3.1", "cupy-cuda13x": "14.2"}


@pytest.mark.parametrize(
    ("more", "driver", "failed"),
    [
        ({}, 13, []),
        ({"numpy": "2.5.2"}, 13, ["numpy"]),
        ({"numba-cuda": "0.20.0"}, 13, ["numba-cuda"]),
        ({"cuda-core": "1.3.1"}, 13, ["cuda-core and cuda-bindings"]),
        ({"cuda-core": "1.3.1", "cuda-bindings": "13.5.1"}, 13, []),
        ({"cupy-cuda11x": "13.0"}, 13, ["one CuPy", "one CUDA version"]),
        ({"cupy": "14.2.0"}, 13, ["one CuPy"]),
        ({"rmm-cu12": "26.10.0"}, 13, ["one CUDA version"]),
        ({"bridges": "3.4"}, 13, ["package name"]),
        ({}, 12, ["driver and packages"]),
    ],
)
def test_the_doctor_knows_the_bad_mixes(more, driver, failed):
    checks = [c for c in checkup.check_packages(GOOD | more, driver) if c.verdict == checkup.FAILED]
    assert [check.what for check in checks] == failed and all(check.fix for check in checks)


def test_the_doctor_imports_what_it_vouches_for(tmp_path, monkeypatch):
    assert checkup.check_import("cuda.core").verdict == checkup.OK
    (tmp_path / "rmm.py").write_text("raise ImportError('librmm.so: cannot open')")
    monkeypatch.chdir(tmp_path)
    check = checkup.check_import("rmm")
    assert (check.verdict, check.found) == (checkup.FAILED, "ImportError: librmm.so: cannot open")
    assert "rmm-cu13" in check.fix


def test_the_doctor_names_the_build():
    check = checkup.check_build()
    assert check.found.startswith("compiled" if COMPILED else "interpreted")
    assert ("C compiler" in check.fix) != COMPILED


def test_the_doctor_sees_that_cupy_has_left():
    bridges.install("driver")
    cupy.cuda.set_allocator(cupy.cuda.MemoryPool().malloc)
    (check,) = [check for check in checkup.check_libraries() if check.verdict == checkup.FAILED]
    assert check.what == "cupy" and "has left" in check.found


@pytest.mark.gpu
def test_the_doctor_makes_a_round_trip_on_each_pool():
    done = command("doctor")
    assert done.returncode == 0 and done.stdout.count("round trip through Numba and CuPy") == 5, (
        done
    )


@pytest.mark.gpu
def test_the_demo_matches_numpy():
    done = command("demo")
    assert done.returncode == 0 and done.stdout.count("| yes") == 2, done
