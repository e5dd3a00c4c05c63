"""What `bridges doctor` checks."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from bridges._api import install as _install
from bridges._base.packages import LIBRARIES, simulated
from bridges._base.sizes import pretty
from bridges._cuda import api
from bridges._pool import allocate
from bridges._pool.library import registry
from bridges._reports.snapshot import NOT_IMPORTED
from bridges._reports.table import Table
from bridges.errors import BridgesError

OK, NOTE, FAILED = "ok", "note", "FAILED"
_SHOWN = "pool-bridges numpy numba numba-cuda numba-cuda-mlir cuda-bindings cuda-core".split()
_SHOWN += ["nvidia-ml-py", "torch", "jax"]
_BUILD_FOR_CUDA = re.compile(r"(?:cupy-cuda|rmm-cu|cudf-cu)(\d\d)x?")
_WHY = {"numpy": " (from 2.5 on, it breaks numba-cuda's compiler)"}
_MOST_SECONDS = 300
_BINDINGS_FOR_CORE_1_3 = {12: "12.9.8", 13: "13.5.0"}


class Check(NamedTuple):
    what: str
    verdict: str
    found: str
    fix: str = ""


def run() -> list[Check]:
    installed = reversed(list(metadata.distributions()))  # The first on the path wins.
    versions = {str(canonicalize_name(d.name)): d.version for d in installed if d.name}
    driver = list(check_driver())
    usable = driver[0].verdict == OK
    checks = [
        *driver,
        check_build(),
        *check_packages(versions, api.version() // 1000 if usable else None),
    ]
    present = [name for name, library in LIBRARIES.items() if library.installed()]
    with ThreadPoolExecutor() as threads:
        checks += threads.map(check_import, present)
    if usable:
        names = [
            name for name in _install.POOLS if name not in LIBRARIES or LIBRARIES[name].installed()
        ]
        with ThreadPoolExecutor() as threads:
            checks += threads.map(check_round_trip, names)
        checks += [check_pausing(), *check_libraries()]
    return checks


def table(checks: list[Check] | None = None) -> Table:
    checks = run() if checks is None else checks
    failed = sum(check.verdict == FAILED for check in checks)
    fixes = [f"{check.what}: {check.fix}" for check in checks if check.fix]
    rows = [check[:3] for check in checks]
    title = f"{failed} check(s) failed" if failed else "Every check passed"
    return Table(title, ("check", "result", "found"), rows, fixes)


def check_driver() -> Iterator[Check]:
    if simulated():
        yield Check("driver", FAILED, "Numba's simulator is on", "unset NUMBA_ENABLE_CUDASIM")
        return
    try:
        version = api.version()
    except BridgesError as error:
        yield Check("driver", FAILED, "CUDA did not start", str(error))
        return
    yield Check("driver", OK, f"runs CUDA up to {version // 1000}.{version % 1000 // 10}")
    for device in range(api.device_count):
        yield Check(
            f"GPU {device}", OK, f"{api.device_name(device)}, {pretty(api.card_bytes(device))}"
        )


def check_build() -> Check:
    if not str(allocate.__file__).endswith(".py"):
        return Check("build", OK, "compiled")
    found = "interpreted, so it is slower, and a Ctrl-C during a free can be lost"
    fix = "install a C compiler and Python's headers, then install pool-bridges again"
    return Check("build", NOTE, found, fix)


def check_packages(versions: Mapping[str, str], driver_major: int | None) -> Iterator[Check]:
    builds_for = {name: _BUILD_FOR_CUDA.fullmatch(name) for name in versions}
    majors = {name: int(match[1]) for name, match in builds_for.items() if match}
    for name in ("cuda-bindings", "numba-cuda"):
        if name not in versions:
            yield Check(name, FAILED, "not installed", f"pip install {name}")
    if "cuda-bindings" in versions:
        majors["cuda-bindings"] = Version(versions["cuda-bindings"]).major
    shown = dict.fromkeys(name for name in (*_SHOWN, *sorted(majors)) if name in versions)
    needs = _needs()
    for name in shown:
        if name in needs and not needs[name].specifier.contains(versions[name], prereleases=True):
            wanted = f"{name}{needs[name].specifier}"
            yield Check(
                name, FAILED, f"{versions[name]}{_WHY.get(name, '')}", f'pip install "{wanted}"'
            )
        else:
            yield Check(name, OK, versions[name])
    builds = sorted(name for name in versions if name == "cupy" or name.startswith("cupy-cuda"))
    if len(builds) > 1:
        fix = f"pip uninstall {' '.join(builds)}, then install only one"
        yield Check("one CuPy", FAILED, f"{' and '.join(builds)} overwrite each other", fix)
    if len(set(majors.values())) > 1:
        found = ", ".join(f"{name} is for {major}" for name, major in sorted(majors.items()))
        fix = "uninstall those of one CUDA version, and install their builds for the other"
        yield Check("one CUDA version", FAILED, found, fix)
    if driver_major is not None and max(majors.values(), default=0) > driver_major:
        found = f"the packages are for CUDA {max(majors.values())}, the driver for {driver_major}"
        yield Check(
            "driver and packages", FAILED, found, "update the driver, or use the cu12 extra"
        )
    yield from _check_cuda_core(versions)
    if "bridges" in versions:
        fix = "pip uninstall bridges pool-bridges, then install pool-bridges again"
        yield Check("package name", FAILED, 'the unrelated "bridges" package is installed', fix)


def _check_cuda_core(versions: Mapping[str, str]) -> Iterator[Check]:
    """cuda-core does not tell pip which cuda-bindings it needs, unless an extra is asked for."""
    if not {"cuda-core", "cuda-bindings"} <= versions.keys():
        return
    core, bindings = Version(versions["cuda-core"]), Version(versions["cuda-bindings"])
    least = _BINDINGS_FOR_CORE_1_3.get(bindings.major, "0")
    if core >= Version("1.3") and bindings < Version(least):
        found = f"cuda-core {core} cannot be imported with cuda-bindings {bindings}"
        fix = f'pip install "cuda-core<1.3", or "cuda-bindings>={least},<{bindings.major + 1}"'
        yield Check("cuda-core and cuda-bindings", FAILED, found, fix)


def check_import(name: str) -> Check:
    library = LIBRARIES[name]
    module = library.module.removesuffix(".texture")
    fix = "fix any other failure first, and if there is none, run: pip install --force-reinstall "
    return _run(
        f"import {module}", ["-c", f"import {module}; print('imports')"], fix + library.pip_name
    )


def _needs() -> dict[str, Requirement]:
    """The versions that we ask for."""
    ours = metadata.distributions(name="pool-bridges")
    needs = (Requirement(line) for distribution in ours for line in distribution.requires or ())
    return {need.name: need for need in needs if need.specifier}


def check_round_trip(pool: str) -> Check:
    arguments = ["-m", "bridges._api.round_trip", pool]
    fix = f"fix any other failure first; to see the whole error, run: python {' '.join(arguments)}"
    return _run(f"{pool} pool", arguments, fix)


def check_pausing() -> Check:
    """All else works without it, so a failure is only a note."""
    found = _run("pause()", ["-m", "bridges._api.round_trip", "pause"], "")
    return found if found.verdict == OK else found._replace(verdict=NOTE)


def _run(what: str, arguments: list[str], fix: str) -> Check:
    """Run Python apart, so that a crash is a finding and the caller's pool is untouched."""
    command = [sys.executable, *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_MOST_SECONDS)
    except subprocess.TimeoutExpired:
        return Check(what, FAILED, f"no answer in {_MOST_SECONDS} s", fix)
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        return Check(what, FAILED, last or f"exit code {done.returncode}", fix)
    return Check(what, OK, done.stdout.strip().rpartition("\n")[2])


def check_libraries() -> Iterator[Check]:
    """Only where the doctor runs inside a program that has a pool installed."""
    if _install.current_pool() is None:
        return
    for name, library in _install.snapshot().libraries.items():
        if library.shared:
            yield Check(name, NOTE if library._has_features_off else OK, library.reason)
        elif library.reason != NOT_IMPORTED and (
            registry[name].optional or not registry[name].pool
        ):
            yield Check(name, NOTE, library.reason)
        elif library.reason != NOT_IMPORTED:
            yield Check(
                name, FAILED, library.reason, "remove that setting, and call install() again"
            )
