"""The `no_gpu_leaks` fixture. Until a test asks for it, nothing else of ours is imported."""

from __future__ import annotations

import weakref
from collections.abc import Generator, Iterator

import pytest

__all__ = ["no_gpu_leaks"]

# Every pytest in the environment loads this module, so it asks nothing new of pytest.
_running: weakref.WeakSet[pytest.Item] = weakref.WeakSet()


@pytest.fixture
def no_gpu_leaks(request: pytest.FixtureRequest) -> Iterator[None]:
    """Fail the test if it leaves GPU memory allocated, and name the lines that allocated it.

    What its fixtures allocate is not counted. With no pool installed, one is for this test.
    """
    import bridges

    if request.node in _running:
        pytest.fail("no_gpu_leaks must be asked for before the test starts", pytrace=False)
    ours = bridges.current_pool() is None
    if ours:
        bridges.install()
    yield
    if ours:
        bridges.uninstall()


# Around the call, and not in the fixture's teardown, so that a leak is a failure and not an error.
@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    if "no_gpu_leaks" not in getattr(item, "fixturenames", ()):
        _running.add(item)
        return (yield)
    from bridges._insight.leaks import LeakCheck

    with LeakCheck() as check:
        result = yield
    if check.report:
        pytest.fail(check.report, pytrace=False)
    return result
