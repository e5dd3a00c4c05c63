"""BRIDGES_POOL installs the pool with no code. These tests need our .pth."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import bridges
from tests.support import run, script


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
