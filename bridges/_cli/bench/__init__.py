"""`bridges bench`. Each section is a module whose `measure()` returns tables."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import platform
import warnings

from bridges.errors import MissingPackageError

# With the package that each needs besides Numba and CuPy.
SECTIONS = {
    "calls": "rmm",
    "everyday": "rmm",
    "overlap": "torch",
    "features": None,
    "peak": "torch",
    "programs": None,
    "cudf": "cudf",
    "bugs": None,
    "pause": None,
}


def main(arguments: argparse.Namespace) -> int:
    from bridges._base import packages
    from bridges._cuda import api
    from bridges._reports import text

    api.start()
    packages.require("cupy")
    warnings.filterwarnings("ignore", ".*Grid size")
    print(f"{api.device_name(0)}, Python {platform.python_version()}")
    for name in arguments.sections or SECTIONS:
        package = SECTIONS[name]
        if package is None or importlib.util.find_spec(package):
            print(f"\n{text.render(importlib.import_module(f'{__name__}.{name}').measure())}")
        elif arguments.sections:
            raise MissingPackageError(f"the {name} section needs {package}, which is not installed")
        else:
            print(f"\nThe {name} section was left out: it needs {package}.")
    return 0
