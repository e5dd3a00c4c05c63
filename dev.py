"""Set up .venv if need be, and run something in it. It needs nothing but Python 3.11.

python dev.py demo          a mixed computation, with and without the bridge
python dev.py test          ruff, mypy, import-linter and pytest; more arguments go to pytest
python dev.py lowest        pytest on the lowest versions that pyproject.toml allows
python dev.py resolve       check that we can be installed beside what people already have
python dev.py bench         the benchmark
python dev.py doctor        check the driver, the packages and every pool
python dev.py soak          a million checked allocations from eight threads
python dev.py numba-tests   numba-cuda's own tests under our managers
"""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV, LOWEST_VENV = ROOT / ".venv", ROOT / ".venv-lowest"
PROJECT = (ROOT / "pyproject.toml").read_text()
SETTINGS = tomllib.loads(PROJECT)
MODULES = {
    "demo": ["bridges", "demo"],
    "bench": ["bridges", "bench"],
    "doctor": ["bridges", "doctor"],
    "soak": ["tests.soak"],
    "numba-tests": ["tests.upstream"],
}


# The tests that are run a second time, on the files as they run where there is no C compiler.
ENGINE_TESTS = """captures exhaustion fences graphs holding interrupts lifetime model ordering pools
    scale streams threads tracking views waits"""
# The tests that also run on a GPU with the lowest versions. None of them needs JAX or cuDF.
LOWEST_GPU_TESTS = "cupy graphs launch numba pools rmm views"
BUILT = VENV / "built"
ALREADY_THERE = """numpy==2.0.2 numba==0.61.2 rich==13.9.4 wrapt==1.17.3 torch==2.10.0
    cupy-cuda12x==13.6.0 cudf-cu12==26.8.* cudf-cu12==26.10.* jax[cuda12]""".split()


def driver_major() -> int | None:
    """The CUDA version that the driver runs, or None if there is no GPU."""
    version = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    failed = driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version))
    return None if failed else version.value // 1000


def gpu_workers() -> int:
    """How many of the GPU's tests to run at a time. Each is given 6 GiB of the card."""
    nbytes = ctypes.c_size_t()
    ctypes.CDLL("libcuda.so.1").cuDeviceTotalMem_v2(ctypes.byref(nbytes), 0)
    return max(1, min(nbytes.value // (6 << 30), os.cpu_count() or 1))


def call(program: str, *arguments: str, folder: Path = ROOT, where: Path = VENV) -> None:
    if code := subprocess.call([where / "bin" / program, *arguments], cwd=folder):
        sys.exit(code)


def needs(*extras: str) -> list[str]:
    project = SETTINGS["project"]
    more = [need for extra in extras for need in project["optional-dependencies"][extra]]
    return [*project["dependencies"], *more]


def tools(*groups: str) -> list[str]:
    return [need for name in groups for need in SETTINGS["dependency-groups"][name]]


def pytorch_in(*groups: str) -> list[str]:
    return [need for need in tools(*groups) if need.startswith("torch")]


def files_of(tests: str) -> list[str]:
    found = (path for name in tests.split() for path in ROOT.glob(f"tests/*/test_{name}.py"))
    return [str(path.relative_to(ROOT)) for path in found]


def create(folder: Path) -> None:
    """One that exists is left alone, since its Python may be the one that is running."""
    if not (folder / "bin" / "pip").exists():
        venv.create(folder, with_pip=True)


def set_up(extras: list[str], groups: list[str]) -> None:
    stamps = [VENV / f"{name}.installed" for name in extras + groups]
    if all(stamp.exists() and stamp.read_text() == PROJECT for stamp in stamps):
        return
    print(f"Installing pool-bridges[{','.join(extras)}] into {VENV}", flush=True)
    create(VENV)
    # PyTorch for CUDA 12 pins an nvJitLink that is too old for cuDF, so pip may refuse to install
    # the two together. If PyTorch comes first, pip only warns when it replaces that library.
    if first := pytorch_in(*groups):
        call("python", "-m", "pip", "install", *first)
    rest = [need for need in tools(*groups) if need not in first]
    call("python", "-m", "pip", "install", "--editable", f".[{','.join(extras)}]", *rest)
    for stamp in stamps:
        stamp.write_text(PROJECT)
    BUILT.touch()


def test_lowest(cuda: str, has_gpu: bool, *arguments: str) -> None:
    # pytest itself needs a later pluggy than our bound, which is there for older ones of pytest.
    ours = [need for need in needs(cuda, "dask", "plot") if not need.startswith("pluggy")]
    pins = [re.sub(r">=([\d.]+).*", r"==\1", need) for need in ours]
    if cuda == "cu13":
        pins = [re.sub("cuda-bindings==.*", "cuda-bindings==13.0.3", pin) for pin in pins]
    if has_gpu:  # Only the fake driver has a stand-in for PyTorch.
        pins += pytorch_in(f"gpu-{cuda}")
    create(LOWEST_VENV)
    packages = "--editable", ".", *pins, *tools("build", "test", "lowest")
    call("python", "-m", "pip", "install", *packages, where=LOWEST_VENV)
    chosen = "-m", "not (mlir or cudf or alone)", *arguments
    call("pytest", "-n", "auto", "--fake", *chosen, where=LOWEST_VENV)
    if has_gpu:
        has_paths = any(argument.startswith("tests") for argument in arguments)
        files = [] if has_paths else files_of(LOWEST_GPU_TESTS)
        call("pytest", "-n", str(gpu_workers()), *chosen, *files, where=LOWEST_VENV)


def resolve() -> None:
    def trouble(package: str) -> str:
        command = [str(VENV / "bin" / "uv"), "pip", "compile", "--quiet", "--system-certs", "-"]
        command += ["--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_28"]
        wanted = "\n".join([*needs("cu12"), package])
        done = subprocess.run(command, input=wanted, capture_output=True, text=True)
        print(f"{package}: {'CONFLICT' if done.returncode else 'resolves'}")
        return done.stderr if done.returncode else ""

    with ThreadPoolExecutor() as threads:
        sys.exit("".join(threads.map(trouble, ALREADY_THERE)) or None)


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
        options = "-n", "auto", "--fake", "-m", "not gpu", "--build", "interpreted"
        call("python", "-m", "pytest", *options, *files_of(ENGINE_TESTS), folder=folder)


def test(has_gpu: bool, *arguments: str) -> None:
    call("ruff", "check")
    call("ruff", "format", "--check")
    call("mypy")
    call("lint-imports")
    if any(argument.startswith(("-k", "-m", "tests")) for argument in arguments):
        # A selection may have tests that need the whole card, so a GPU runs one at a time.
        call("pytest", "-n", "0" if has_gpu else "auto", *arguments)
        return
    if has_gpu:
        call("pytest", "-n", "auto", "--fake", "-m", "not gpu")
        call("pytest", "-n", str(gpu_workers()), "-m", "not alone", *arguments)
        call("pytest", "-m", "alone", *arguments)
    else:
        call("pytest", "-n", "auto", *arguments)
    test_interpreted()


def main(task: str = "", *arguments: str) -> None:
    if task not in (*MODULES, "test", "lowest", "resolve"):
        sys.exit(__doc__)
    major = driver_major()
    cuda = "cu12" if major == 12 else "cu13"
    if task == "lowest":
        test_lowest("cu12" if major is None else cuda, major is not None, *arguments)
        return
    if task in ("demo", "doctor"):
        set_up([cuda], ["build"])
    else:
        on_gpu = task in ("test", "bench") and major is not None
        set_up([cuda, "dask", "plot"], ["build", "test", "newest"] + [f"gpu-{cuda}"] * on_gpu)
    if task == "resolve":
        resolve()
    rebuild()
    if task in MODULES:
        call("python", "-m", *MODULES[task], *arguments)
    else:
        test(major is not None, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
