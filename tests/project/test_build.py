"""Building the package where there is no C compiler."""

import shutil
import zipfile

import pytest

from tests.support import ROOT, run


@pytest.mark.fake
def test_without_a_compiler_the_wheel_is_built_and_holds_no_compiled_module(tmp_path):
    shutil.copytree(ROOT / "bridges", tmp_path / "bridges", ignore=shutil.ignore_patterns("*.so"))
    for name in ("README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    done = run("-c", build, cwd=tmp_path, env={"CC": "no-such-compiler"})
    assert done.returncode == 0 and "will run interpreted" in done.stderr, done.stderr
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "bridges/_pool/device.py" in names and "bridges/_base/lock.py" in names
    assert "pool_bridges.pth" in names
    assert not [name for name in names if name.endswith(".so")]
