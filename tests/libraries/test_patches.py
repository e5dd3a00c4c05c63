"""A new version of a library that lacks a name which we patch loses that one feature."""

import sys

import pytest

import bridges
from tests.support import script

AFTER_A_CHANGE = """
    import wrapt, bridges
    from bridges._api import checkup

    def change(module):
        {change}

    wrapt.register_post_import_hook(change, {module!r})
    bridges.install("direct")
    import cupy, rmm, numba.cuda
    numba.cuda.current_context()
    from tests.support import allocate
    now = bridges.snapshot()
    notes = [check for check in checkup.check_libraries() if check.verdict == checkup.NOTE]
"""


@pytest.mark.parametrize(
    ("library", "module", "change", "feature"),
    [
        ("rmm", "rmm", "del module.rmm._initialize", "rmm.reinitialize()"),
        ("rmm", "rmm", "module.rmm._initialize = 3", "rmm.reinitialize()"),
        ("cupy", "cupy", "del module.cuda.stream._BaseStream", "current streams"),
        ("numba", "numba.cuda", "del module.cudadrv.driver.Device.reset", "cuda.close()"),
        ("numba", "numba.cuda", "del module.dispatcher._LAUNCH_CONFIG_KW", "faster launches"),
        ("numba", "numba.cuda", "import numba_cuda as n; n.__version__ = '0.31.0'", "0.31.0"),
        ("numba", "numba.cuda", "del module.dispatcher._LaunchConfiguration", "foreign arguments"),
        ("numba", "numba.cuda", "del module.api.to_device", "faster new arrays"),
    ],
)
def test_one_feature_is_off_and_the_snapshot_and_the_doctor_say_so(
    library, module, change, feature
):
    script(
        AFTER_A_CHANGE.format(change=change, module=module)
        + f"""
    record = now.libraries[{library!r}]
    assert record.shared and {feature!r} in record.reason and {feature!r} in str(now), now
    assert [check.what for check in notes] == [{library!r}], notes
    arrays = cupy.ndarray(8, "u1"), numba.cuda.device_array(8, "u1"), allocate("rmm", 8)
    assert bridges.snapshot().live_bytes == 24
    """
    )


def test_a_library_that_cannot_be_attached_at_all_still_imports():
    script("""
        import wrapt, bridges
        from bridges._api import checkup
        forget = lambda cuda: delattr(cuda.cudadrv.driver, "_memory_manager")
        wrapt.register_post_import_hook(forget, "numba.cuda")
        bridges.install("direct")
        import cupy, numba.cuda
        array, now = cupy.ndarray(8, "u1"), bridges.snapshot()
        assert now.live_bytes == 8 and "does not fit" in now.libraries["numba"].reason
        assert any("_memory_manager" in check.found for check in checkup.check_libraries())
    """)


def test_free_threaded_python_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: False, raising=False)
    with pytest.raises(bridges.BridgesError, match="free-threaded.*PYTHON_GIL=1"):
        bridges.install()
    assert bridges.current_pool() is None
    monkeypatch.undo()
