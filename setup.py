"""Compile the hot path with Cython. If that cannot be done, the same files run interpreted."""

from __future__ import annotations

import itertools
import os
import sys
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.errors import BaseError, CCompilerError

# A module with a .pxd beside it is compiled for speed. These others are compiled because memory
# passes through them on its way to or from the pool, and no signal handler runs in compiled code.
WITHOUT_TYPES = """
    _base/interrupts _base/sites _cuda/api _cuda/context _cuda/graphs _cuda/memory _cuda/streams
    _pool/borrowed _pool/bounds _pool/callbacks _pool/crowding _pool/pauses
    _pool/pinned _pool/settings _pool/slabs
    _arrays/importing _arrays/layout _arrays/ordering _arrays/owners _arrays/routing _arrays/tensors
    _libraries/cuda_core _libraries/cupy/streams _libraries/torch/source
    _libraries/rmm/recovery _libraries/rmm/source
    cupy_pool direct_pool driver_pool
""".split()
SOURCES = [Path("bridges", f"{name}.py") for name in WITHOUT_TYPES]
SOURCES.append(Path("bridges/_cuda/quick.pyx"))
for types in sorted(Path("bridges").rglob("*.pxd")):
    in_cython = types.with_suffix(".pyx")
    SOURCES.append(in_cython if in_cython.exists() else types.with_suffix(".py"))
C_FLAGS = ["-O2", "-g0", "-fno-plt"]
JOBS = os.cpu_count() or 1


# Python runs a line of a .pth file that begins with "import" whenever it starts.
AT_START = 'import os; os.environ.get("BRIDGES_POOL") and __import__("bridges._site")\n'


class WithStartUp(build_py):
    """An editable install takes nothing from the build's folder, so there we write past it."""

    def run(self) -> None:
        super().run()
        install = self.get_finalized_command("install")
        folder = Path(install.install_lib if self.editable_mode else self.build_lib)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "pool_bridges.pth").write_text(AT_START)


class AllOrNothing(build_ext):
    """Compiled modules reach into each other's fields, so none may be left without the rest."""

    def run(self) -> None:
        self.parallel = JOBS
        folders = [self.build_lib] + ["."] * bool(self.inplace)
        files = [self.get_ext_filename(each.name) for each in self.distribution.ext_modules]
        try:
            super().run()
        except (BaseError, CCompilerError) as error:
            print(f"bridges will run interpreted, which is slower: {error}", file=sys.stderr)
            for folder, file in itertools.product(folders, files):
                Path(folder, file).unlink(missing_ok=True)
            self.extensions: list[Extension] = []


if __name__ == "__main__":
    extensions = [
        Extension(".".join(path.with_suffix("").parts), [str(path)], extra_compile_args=C_FLAGS)
        for path in SOURCES
    ]
    # The annotations are for mypy. Cython takes its types from the .pxd files alone.
    directives = {"language_level": 3, "annotation_typing": False, "auto_pickle": False}
    setup(
        cmdclass={"build_ext": AllOrNothing, "build_py": WithStartUp},
        ext_modules=cythonize(
            extensions, build_dir="build/c", nthreads=JOBS, compiler_directives=directives
        ),
    )
