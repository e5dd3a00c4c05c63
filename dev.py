"""Set up .venv if need be, and run something in it. It needs nothing but Python 3.11.

python dev.py demo          a mixed computation, with and without the bridge
python dev.py test          ruff, mypy, import-linter and pytest; more arguments go to pytest
python dev.py bench         the benchmark
python dev.py doctor        check the driver, the packages and every pool
python dev.py soak          a million checked allocations from eight threads
python dev.py numba-tests   numba-cuda's own tests under our managers
"""

from __future__ import annotations

import ctypes
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
MODULES = {
    "demo": ["bridges", "demo"],
    "bench": ["bridges", "bench"],
    "doctor": ["bridges", "doctor"],
    "soak": ["tests.soak"],
    "numba-tests": ["tests.upstream"],
}


# The tests that are run a second time, on the files as they run where there is no C compiler.
ENGINE_TESTS = (
    "exhaustion graphs holding interrupts lifetime model pools scale threads tracking views"
)
BUILT = VENV / "built"


def driver_major() -> int | None:
    """The CUDA version that the driver runs, or None if there is no GPU."""
    version = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    failed = driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version))
    return None if failed else version.value // 1000


def call(program: str, *arguments: str, folder: Path = ROOT) -> None:
    if code := subprocess.call([VENV / "bin" / program, *arguments], cwd=folder):
        sys.exit(code)


def set_up(extras: list[str], groups: list[str]) -> None:
    project = (ROOT / "pyproject.toml").read_text()
    stamps = [VENV / f"{name}.installed" for name in extras + groups]
    if all(stamp.exists() and stamp.read_text() == project for stamp in stamps):
        return
    print(f"Installing pool-bridges[{','.join(extras)}] into {VENV}", flush=True)
    venv.create(VENV, with_pip=True)
    tools = [need for name in groups for need in tomllib.loads(project)["dependency-groups"][name]]
    call("python", "-m", "pip", "install", "--editable", f".[{','.join(extras)}]", *tools)
    for stamp in stamps:
        stamp.write_text(project)
    BUILT.touch()


def rebuild() -> None:
    """Compile again if a file has changed. A stale compiled module would hide the change."""
    files = [ROOT / "setup.py", *(ROOT / "bridges").rglob("*")]
    newest = max(path.stat().st_mtime for path in files if path.suffix in (".py", ".pxd", ".pyx"))
    is_compiled = any(path.suffix == ".so" for path in files)
    if not (is_compiled and BUILT.exists() and BUILT.stat().st_mtime > newest):
        for compiled in (ROOT / "bridges").rglob("*.so"):
            compiled.unlink()
        call("python", "setup.py", "--quiet", "build_ext", "--inplace")
        BUILT.touch()


def test_interpreted() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for part in ("bridges", "tests"):
            shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("*.so"))
        shutil.copy(ROOT / "pyproject.toml", folder)
        files = [f"tests/test_{name}.py" for name in ENGINE_TESTS.split()]
        options = "-n", "auto", "--fake", "-m", "not gpu", "--build", "interpreted"
        call("python", "-m", "pytest", *options, *files, folder=folder)


def main(task: str = "", *arguments: str) -> None:
    if task not in (*MODULES, "test"):
        sys.exit(__doc__)
    major = driver_major()
    cuda = "cu12" if major == 12 else "cu13"
    if task in ("demo", "bench", "doctor"):
        set_up([cuda], ["build"])
    else:
        on_gpu = task == "test" and major is not None
        set_up([cuda, "dask", "plot"], ["build", "test"] + [f"gpu-{cuda}"] * on_gpu)
    rebuild()
    if task in MODULES:
        call("python", "-m", *MODULES[task], *arguments)
        return
    call("ruff", "check")
    call("ruff", "format", "--check")
    call("mypy")
    call("lint-imports")
    if major is None:
        call("pytest", "-n", "auto", *arguments)
    else:
        call("pytest", "-n", "auto", "--fake", "-m", "not gpu")
        call("pytest", *arguments)  # One at a time, since some of these take the whole card.
    if not any(argument == "-k" or argument.startswith("tests") for argument in arguments):
        test_interpreted()


if __name__ == "__main__":
    main(*sys.argv[1:])
