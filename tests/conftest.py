"""A run uses the GPU if there is one, and else the fake driver. Unmarked tests run on either."""

import gc
import importlib
import os
import signal
import sys

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fake", action="store_true", help="use the fake driver even with a GPU")
    parser.addoption("--require-gpu", action="store_true", help="fail any test that is skipped")
    parser.addoption("--mlir", action="store_true", help="use numba-cuda-mlir for numba-cuda")
    parser.addoption("--build", choices=["compiled", "interpreted"], help="refuse the other build")


def _has_gpu():
    from cuda.bindings import driver

    try:
        return not driver.cuInit(0)[0]
    except RuntimeError:
        return False


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, so the tests that send it would wait for good.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    fake = config.getoption("--fake") or not _has_gpu()
    os.environ["BRIDGES_TEST_DRIVER"] = "fake" if fake else "gpu"
    os.environ["BRIDGES_TEST_NUMBA"] = "mlir" if config.getoption("--mlir") else "numba"
    if fake:
        import tests.fake

        tests.fake.activate()
    if config.getoption("--build") not in (None, _build()):
        raise pytest.UsageError(f"the bridges that was imported is {_build()}")


def _build():
    from tests.support import COMPILED

    return "compiled" if COMPILED else "interpreted"


def pytest_report_header():
    return f"driver: {os.environ['BRIDGES_TEST_DRIVER']}, build: {_build()}"


def pytest_ignore_collect(collection_path, config):
    """These files import numba-cuda, after which our helpers would make its arrays in all tests."""
    names = "test_launch.py", "test_methods.py", "test_differential.py", "test_stored.py"
    names += ("test_indexes.py", "test_planted_bugs.py")
    if config.getoption("--mlir") and collection_path.name in names:
        return True
    return None


def _deselect(config, items, unwanted):
    config.hook.pytest_deselected(items=[item for item in items if unwanted(item)])
    items[:] = [item for item in items if not unwanted(item)]


def pytest_collection_modifyitems(config, items):
    other_build = {"compiled": "interpreted", "interpreted": "compiled"}[_build()]
    _deselect(config, items, lambda item: item.get_closest_marker(other_build))
    if os.environ["BRIDGES_TEST_DRIVER"] == "fake":
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        return
    _deselect(config, items, lambda i: i.get_closest_marker("fake") or "fake" in i.fixturenames)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--require-gpu"):
        report.outcome, report.longrepr = "failed", f"--require-gpu: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session")
def _libraries():
    import cupy  # noqa: F401
    import rmm  # noqa: F401

    import tests.fake
    from tests import support

    if support.FAKE:
        support.numba_cuda()
        tests.fake.add_packages()
    # Started here, so that "auto" does not depend on which test came first.
    importlib.import_module("torch").cuda.init()
    support.numba_cuda().current_context()
    gc.collect()
    gc.freeze()  # so that the many collections in these tests are quick


@pytest.fixture(autouse=True)
def _clean_slate(_libraries):
    import cupy
    import rmm

    import bridges
    from bridges._pool.streams import streams_of
    from tests import support

    yield
    if support.FAKE:
        driver = _fake_driver()
        driver.failure, driver.version = None, 13000
        for stream in list(driver.captures):
            driver.captures.pop(stream)
            streams_of[0].end_capture_on(stream)
        driver.finish()
        driver.select(0)
    bridges.uninstall()
    gc.collect()
    bridges.trim()
    default = cupy.get_default_memory_pool()
    cupy.cuda.set_allocator(default.malloc)
    default.set_limit(0)
    default.free_all_blocks()
    rmm.reinitialize()
    if support.FAKE:
        # After a test with stream safety off, the next one would count a wait that is not its own.
        for streams in streams_of.values():
            streams.has_unsafe_frees = False
        misuses, driver.misuses = driver.misuses, []
        assert not misuses


@pytest.fixture(autouse=True)
def _only_one_numba():
    """Under --mlir, fail the test that imports numba-cuda, not a later one that it affects."""
    from tests import support

    is_forbidden = support.MLIR and "numba.cuda" not in sys.modules
    yield
    if is_forbidden and "numba.cuda" in sys.modules:
        pytest.fail(
            "This test imported numba-cuda, so our helpers will make its arrays in later tests. "
            "Use the `cuda` fixture, and `NUMBA` from tests/support.py in `libraries=`."
        )


def _fake_driver():
    import tests.fake

    return tests.fake.activate()


@pytest.fixture
def fake():
    driver = _fake_driver()
    driver.calls.clear()
    driver.host_waits = 0
    return driver


@pytest.fixture(params=["cupy", "rmm", "torch", "driver", "direct"])
def pool(request):
    """Each kind of pool in turn, installed."""
    import bridges

    return bridges.install(request.param)


@pytest.fixture(params=["cupy", "rmm", "torch", "driver"])
def caching_pool(request):
    import bridges

    return bridges.install(request.param)


@pytest.fixture
def cuda():
    from tests import support

    return support.numba_cuda()
