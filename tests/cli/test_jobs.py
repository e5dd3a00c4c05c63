"""`bridges run` over a job's processes. These tests need our .pth."""

import py_compile
import re
import signal
import subprocess
import sys
import textwrap
import zipapp

import pytest

from tests.cli.test_cli import command
from tests.support import ACTIVATE, run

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
