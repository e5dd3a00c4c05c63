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
import subprocess
import sys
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


def driver_major() -> int | None:
    """The CUDA version that the driver runs, or None if there is no GPU."""
    version = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    failed = driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version))
    return None if failed else version.value // 1000


def call(program: str, *arguments: str) -> None:
    if code := subprocess.call([VENV / "bin" / program, *arguments], cwd=ROOT):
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


def main(task: str = "", *arguments: str) -> None:
    if task not in (*MODULES, "test"):
        sys.exit(__doc__)
    major = driver_major()
    cuda = "cu12" if major == 12 else "cu13"
    if task in ("demo", "bench", "doctor"):
        set_up([cuda], [])
    else:
        on_gpu = task == "test" and major is not None
        set_up([cuda, "dask", "plot"], ["test", f"gpu-{cuda}"] if on_gpu else ["test"])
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
        call("pytest", *arguments)  # one at a time: some of these take the whole card


if __name__ == "__main__":
    main(*sys.argv[1:])
