"""Two fixtures that find leaks, and a mark that limits a test's peak.

Every pytest in the environment loads this module. So it asks nothing new of pytest, and until a
test uses one of the three, nothing else of ours is imported.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Generator, Iterator

import pytest

__all__ = ["no_gpu_leaks", "no_tensor_leaks"]

_MARK = "limit_gpu_memory"
_running: weakref.WeakSet[pytest.Item] = weakref.WeakSet()


def pytest_configure(config: pytest.Config) -> None:
    summary = 'fail the test if what it allocates on the GPU peaks above a size such as "2 GB"'
    config.addinivalue_line("markers", f"{_MARK}(size): {summary}")


@pytest.fixture
def no_gpu_leaks(request: pytest.FixtureRequest) -> Iterator[None]:
    """Fail the test if it leaves GPU memory allocated, and name the lines that allocated it.

    What its fixtures allocate is not counted, nor are PyTorch's tensors. With no pool installed,
    one is for this test.
    """
    if request.node in _running:
        pytest.fail("no_gpu_leaks must be asked for before the test starts", pytrace=False)
    with _a_pool():
        yield


@pytest.fixture
def no_tensor_leaks(no_gpu_leaks: None) -> None:
    """Like `no_gpu_leaks`, but tensors count too."""


# This is around the call, and not in a teardown, so that the result is a failure and not an error.
@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    fixtures, mark = getattr(item, "fixturenames", ()), item.get_closest_marker(_MARK)
    with contextlib.ExitStack() as checks:
        if "no_gpu_leaks" in fixtures:
            checks.enter_context(_without_leaks("no_tensor_leaks" in fixtures))
        else:
            _running.add(item)
        if mark is not None:
            checks.enter_context(_within_limit(mark))
        return (yield)


@contextlib.contextmanager
def _a_pool() -> Iterator[None]:
    import bridges

    is_ours = bridges.current_pool() is None
    if is_ours:
        bridges.install()
    try:
        yield
    finally:
        if is_ours:
            bridges.uninstall()


@contextlib.contextmanager
def _without_leaks(with_tensors: bool) -> Iterator[None]:
    from bridges._inspect.leaks import LeakCheck

    with LeakCheck(with_tensors) as check:
        yield
    if check.report:
        pytest.fail(check.report, pytrace=False)


@contextlib.contextmanager
def _within_limit(mark: pytest.Mark) -> Iterator[None]:
    from bridges._api.peak_check import PeakCheck

    given = [*mark.args, *mark.kwargs.values()]
    try:
        if len(given) != 1:
            raise TypeError(f'{_MARK} takes one size, as in {_MARK}("2 GB")')
        check = PeakCheck(given[0])
    except (TypeError, ValueError) as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    with _a_pool(), check:
        yield
    if check.report:
        pytest.fail(check.report, pytrace=False)
