"""Activation by the environment, and `bridges run` over a job's processes. These need our .pth."""

import os
import py_compile
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import venv
import zipapp
from pathlib import Path

import pytest

import bridges
from tests.cli.test_cli import command
from tests.support import ACTIVATE, run, script

WORK = f"""
import multiprocessing, os, signal, subprocess, sys, time
{ACTIVATE}

def work(mebibytes, barrier=None, ending=""):
    import cupy
    array = cupy.empty(mebibytes << 20, "u1")
    barrier and barrier.wait()
    exec(ending)
"""


def job(folder, body, *options):
    main = textwrap.indent(textwrap.dedent(body), "    ")
    (folder / "job.py").write_text(f"{WORK}\nif __name__ == '__main__':{main}")
    return command("run", *options, "job.py", cwd=folder)


def test_the_variables_install_the_pool_at_the_first_import_of_a_gpu_library():
    script(
        """
        import sys
        assert not sys.modules["bridges._pool.installed"].installed.pool
        assert "numpy" not in sys.modules or fake
        import cupy, bridges
        array = cupy.empty(1000, "u1")
        now = bridges.snapshot()
        assert (now.pool, now.limit_bytes, now.live_bytes) == ("driver", 10**9, 1000)
        """,
        BRIDGES_POOL=" Driver",
        BRIDGES_LIMIT="1 GB",
    )


@pytest.mark.parametrize(("pool", "imported"), [("", "[]"), ("auto", "['bridges']")])
def test_the_start_imports_nothing_unless_asked_and_never_numpy(pool, imported):
    code = "import sys; print(sorted({'bridges', 'numpy'} & set(sys.modules)))"
    assert run("-c", code, env={"BRIDGES_POOL": pool}).stdout == f"{imported}\n"


@pytest.fixture
def start_apart(tmp_path):
    """Starts a Python that has our .pth, and only after it the folders that are given."""
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    pth = next(path for each in sys.path if (path := Path(each, "pool_bridges.pth")).exists())
    (packages / "bridges").symlink_to(Path(bridges.__file__).parent)

    def start(later_folders, is_added_by_hand=False):
        (tmp_path / "by_hand").mkdir()
        shutil.copy(pth, tmp_path / "by_hand" if is_added_by_hand else packages)
        (packages / "zz_later.pth").write_text("\n".join(later_folders))
        (packages / "sitecustomize.py").write_text("")
        code = f"import site, sys; site.addsitedir({str(tmp_path / 'by_hand')!r}); "
        code += "print('bridges._startup' in sys.modules, 'sitecustomize' in sys.modules)"
        arguments, env = [tmp_path / "bin/python", "-I", "-c", code], {"BRIDGES_POOL": "auto"}
        return subprocess.run(arguments, env=os.environ | env, capture_output=True, text=True)

    return start


@pytest.mark.fake
@pytest.mark.parametrize("is_added_by_hand", [False, True])
def test_what_we_need_may_be_in_a_later_folder_of_packages(start_apart, is_added_by_hand):
    done = start_apart(sys.path, is_added_by_hand)
    assert (done.stdout, done.stderr) == ("True True\n", "")


@pytest.mark.fake
def test_a_program_under_dash_s_may_add_our_folder_by_itself():
    code = f"import site, sys; [site.addsitedir(each) for each in {sys.path}]; "
    code += "print('bridges._startup' in sys.modules)"
    assert run("-S", "-c", code, env={"BRIDGES_POOL": "auto"}).stdout == "True\n"


@pytest.mark.fake
def test_python_starts_though_a_package_that_we_need_is_missing(start_apart):
    done = start_apart([])
    assert done.stdout == "False True\n"
    assert re.fullmatch("bridges: BRIDGES_POOL has no effect.*No module named.*\n", done.stderr)


@pytest.mark.parametrize(
    ("pool", "limit", "message"), [("best", "", "choose from"), ("auto", "8", "ambiguous")]
)
def test_a_bad_value_gives_one_message(pool, limit, message):
    done = run("-c", "import cupy", env={"BRIDGES_POOL": pool, "BRIDGES_LIMIT": limit})
    assert done.returncode == 1 and re.fullmatch(
        f"bridges .BRIDGES_POOL.*{message}.*\n", done.stderr
    )


def test_pytest_does_not_warn_that_we_were_imported_before_it(tmp_path):
    """It marks a wheel's package for rewriting in this way, since that has a plugin."""
    (tmp_path / "conftest.py").write_text(
        "import pytest; pytest.register_assert_rewrite('bridges')"
    )
    (tmp_path / "test_it.py").write_text("def test_it(): pass")
    done = run(
        "-m",
        "pytest",
        "-q",
        "-Werror::pytest.PytestAssertRewriteWarning",
        tmp_path,
        env={"BRIDGES_POOL": "auto"},
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("cupy", ["raise ImportError('no libcudart')", "is_the_users = True"])
def test_a_cupy_that_is_broken_or_another_does_not_stop_a_program_without_it(tmp_path, cupy):
    (tmp_path / "cupy.py").write_text(cupy)
    script(
        f"""
        import sys, warnings, wrapt
        warnings.simplefilter("ignore")
        sys.path.insert(0, {str(tmp_path)!r})
        del wrapt.importer._post_import_hooks["cupy"][: bool(fake)]  # That would fake it.
        from numba import cuda
        import bridges
        array = cuda.device_array(1000, "u1")
        assert (bridges.snapshot().pool, bridges.snapshot().live_bytes) == ("driver", 1000)
        """,
        BRIDGES_POOL="auto",
    )


@pytest.mark.gpu
def test_the_variable_gives_no_warning_under_numbas_simulator():
    settings = {"BRIDGES_POOL": "auto", "NUMBA_ENABLE_CUDASIM": "1"}
    done = run("-Werror::RuntimeWarning", "-c", "from numba import cuda", env=settings)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_process_with_no_gpu_goes_on_without_the_pool():
    done = run("-c", "import cupy", env={"BRIDGES_POOL": "auto", "CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_workers_have_a_row_each_and_the_job_has_a_peak(tmp_path, method):
    body = f"""
        import cupy
        context = multiprocessing.get_context({method!r})
        barrier = context.Barrier(2)
        for sizes in ((30, 50), (60, 1)):
            workers = [context.Process(None, work, f"<w{{n}}>", (n, barrier)) for n in sizes]
            [worker.start() for worker in workers], [worker.join() for worker in workers]
            time.sleep(0.3)
    """
    done = job(tmp_path, body, "--limit", "1 GB", "--report", "out.html")
    assert done.returncode == 0 and "The job's peak: 80.0 MiB" in done.stderr, done.stderr
    for size in (30, 50, 60):
        assert re.search(rf"<w{size}> +\| +{size}.0 MiB \| ended", done.stderr)
    assert "limit of 1 GB is for each process" in done.stderr and "job.py:7 " in done.stderr
    assert "&lt;w30&gt;" in (tmp_path / "out.html").read_text()


def test_the_limit_binds_a_subprocess(tmp_path):
    body = """
        code = "import job; job.work(3); job.work(200)"
        sys.exit(subprocess.run([sys.executable, "-c", code]).returncode)
    """
    done = job(tmp_path, body, "--limit", "100MiB")
    assert done.returncode == 1 and "OutOfMemoryError" in done.stderr
    assert "The job's peak: 3.0 MiB" in done.stderr


def test_a_worker_that_is_killed_still_has_its_peak(tmp_path):
    body = """
        arguments = 7, None, "os.kill(os.getpid(), signal.SIGKILL)"
        multiprocessing.get_context("spawn").Process(target=work, args=arguments).start()
    """
    done = job(tmp_path, body)
    assert done.returncode == 0 and re.search(r"7.0 MiB \| killed", done.stderr), done.stderr


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL", "SIGINT"])
def test_a_signal_ends_the_job_as_it_would_without_us_and_leaves_a_report(tmp_path, name):
    body = f"""
        work(5, None, "time.sleep(1); os.kill(os.getpid(), signal.{name}); time.sleep(9)")
    """
    done = job(tmp_path, body, "--report", "out.html")
    assert done.returncode == -getattr(signal, name), done.stderr
    assert re.search(r"job.py:7 +\| cupy +\| 5.0 MiB", done.stderr)
    assert "5.0 MiB" in (tmp_path / "out.html").read_text()


@pytest.mark.parametrize("program", ["app", "app.pyz", "app.pyc", "-mapp"])
def test_run_takes_what_python_takes(tmp_path, program):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__main__.py").write_text(
        "import sys, cupy; cupy.empty(1 << 20, 'u1'); print(__name__, sys.argv[1:])"
    )
    zipapp.create_archive(tmp_path / "app")
    py_compile.compile(tmp_path / "app" / "__main__.py", tmp_path / "app.pyc")
    done = command("run", "--pool=cupy", "--limit", "1GB", program, "-mine", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "__main__ ['-mine']\n"), done.stderr
    assert "Peak: 1.0 MiB" in done.stderr


def test_the_script_has_the_path_and_the_globals_that_python_gives_it(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "job.py").write_text("import sys; print(sys.path, sorted(globals()))")
    plain, ours = (
        subprocess.check_output([sys.executable, *before, "app/job.py"], cwd=tmp_path)
        for before in ([], ["-m", "bridges", "run"])
    )
    assert ours == plain


def test_the_script_is_the_first_to_import_numpy(tmp_path):
    """NumPy reads settings, such as its number of threads, that the script may yet make."""
    (tmp_path / "job.py").write_text("import sys; print('numpy' in sys.modules)")
    assert run("-m", "bridges", "run", "job.py", cwd=tmp_path).stdout == "False\n"


def test_a_process_limit_binds_a_workers_tensors(tmp_path):
    body = """
        worker = "import tests.fake; tests.fake.add_packages()" if fake else "pass"
        worker += "; from tests.support import allocate; kept = allocate('torch', 60 << 20)"
        worker += "; print('one', flush=True); allocate('torch', 60 << 20)"
        subprocess.run([sys.executable, "-c", worker])
    """
    done = job(tmp_path, body, "--process-limit", "100 MiB")
    assert done.stdout == "one\n" and "torch.OutOfMemoryError" in done.stderr
    assert "The process_limit of 100 MiB is for each process." in done.stderr


def test_the_end_is_pythons_own(tmp_path):
    """Python stops a manager, and runs exit handlers, before it waits for the workers."""
    body = """
        import atexit
        manager, worker = multiprocessing.Manager(), multiprocessing.Process(target=signal.pause)
        worker.start(), atexit.register(worker.terminate)
        __builtins__.print(type(__loader__).__name__)
        work(3)
    """
    done = job(tmp_path, body)
    assert (done.returncode, done.stdout) == (0, "SourceFileLoader\n")
    assert "Peak: 3.0 MiB" in done.stderr


def test_a_fork_after_uninstall_is_silent_and_an_exec_is_followed(tmp_path):
    body = """
        if sys.argv[1:]:
            sys.exit(time.sleep(0.5) or work(3))
        import bridges, cupy
        bridges.uninstall()
        os.waitpid(os.fork() or os._exit(0), 0)
        os.execv(sys.executable, [sys.executable, "job.py", "again"])
    """
    done = job(tmp_path, body)
    assert "Traceback" not in done.stderr and "Peak: 3.0 MiB" in done.stderr
