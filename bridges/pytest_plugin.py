"""Two fixtures that find leaks, a mark that allows some, one for a test's peak, and `--gpu-check`.

Every pytest in the environment loads this module. So it asks nothing new of pytest, and until a
test uses one of those, nothing else of ours is imported.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest

import bridges

__all__ = ["no_gpu_leaks", "no_tensor_leaks"]

_PEAK, _LEAKS = "limit_gpu_memory", "limit_gpu_leaks"
_running: weakref.WeakSet[pytest.Item] = weakref.WeakSet()


def pytest_addoption(parser: pytest.Parser) -> None:
    summary = "run each test under bridges.install(check=True), and check at its end"
    parser.addoption("--gpu-check", action="store_true", help=summary)


def pytest_configure(config: pytest.Config) -> None:
    summary = 'fail the test if what it allocates on the GPU peaks above a size such as "2 GB"'
    config.addinivalue_line("markers", f"{_PEAK}(size): {summary}")
    summary = "fail the test if any one line leaves more GPU memory allocated than this size"
    config.addinivalue_line("markers", f"{_LEAKS}(size, filter_fn=None): {summary}")


@pytest.fixture
def no_gpu_leaks(request: pytest.FixtureRequest) -> Iterator[None]:
    """Fail the test if it leaves GPU memory allocated, and name the lines that allocated it.

    What its fixtures allocate is not counted, nor are PyTorch's tensors and JAX's arrays. With no
    pool installed, one is for this test.
    """
    if request.node in _running:
        pytest.fail("no_gpu_leaks must be asked for before the test starts", pytrace=False)
    with _a_pool():
        yield


@pytest.fixture
def no_tensor_leaks(no_gpu_leaks: None) -> None:
    """Like `no_gpu_leaks`, but tensors and JAX's arrays count too."""


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """An earlier test may have uninstalled the pool."""
    if item.config.getoption("--gpu-check"):
        bridges.install(check=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, object, object]:
    """What a fixture or a failed test has done must not be laid at the next test's door."""
    result = yield
    if item.config.getoption("--gpu-check"):
        bridges.check()
    return result


# This is around the call, and not in a teardown, so that the result is a failure and not an error.
@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    fixtures = getattr(item, "fixturenames", ())
    leaks, peak = item.get_closest_marker(_LEAKS), item.get_closest_marker(_PEAK)
    with contextlib.ExitStack() as checks:
        if leaks is not None or "no_gpu_leaks" in fixtures:
            with_tensors = "no_tensor_leaks" in fixtures
            checks.enter_context(_checking(leaks, functools.partial(_leak_check, with_tensors)))
        else:
            _running.add(item)
        if peak is not None:
            checks.enter_context(_checking(peak, _peak_check))
        result = yield
        if item.config.getoption("--gpu-check"):
            bridges.check()
        return result


@contextlib.contextmanager
def _a_pool() -> Iterator[None]:
    is_ours = bridges.current_pool() is None
    if is_ours:
        bridges.install()
    try:
        yield
    finally:
        if is_ours:
            bridges.uninstall()


@contextlib.contextmanager
def _checking(mark: pytest.Mark | None, make_check: Callable[..., Any]) -> Iterator[None]:
    """`make_check` takes the arguments of the mark."""
    try:
        check = make_check(0) if mark is None else make_check(*mark.args, **mark.kwargs)
    except (TypeError, ValueError) as error:
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    with _a_pool(), check:
        yield
    if check.report:
        pytest.fail(check.report, pytrace=False)


def _leak_check(with_tensors: bool, *given: Any, filter_fn: Any = None, **named: Any) -> Any:
    from bridges._inspect.leaks import LeakCheck

    if not (filter_fn is None or callable(filter_fn)):
        raise TypeError(f"the filter_fn of {_LEAKS} must be callable, not {filter_fn!r}")
    return LeakCheck(with_tensors, _size(_LEAKS, *given, *named.values()), filter_fn or bool)


def _peak_check(*given: Any, **named: Any) -> Any:
    from bridges._inspect.peak_check import PeakCheck

    return PeakCheck(_size(_PEAK, *given, *named.values()))


def _size(mark: str, *given: Any) -> Any:
    from bridges._base.sizes import parse_size

    if len(given) != 1:
        raise TypeError(f'{mark} takes one size, as in {mark}("2 GB")')
    return parse_size(given[0], mark)
