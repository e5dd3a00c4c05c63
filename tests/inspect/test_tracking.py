"""`track()`."""

import inspect
import threading

import cupy
import numpy as np
import pytest

import bridges
from tests.support import MIB, NUMBA, allocate


def here(offset=0):
    return f"test_tracking.py:{inspect.stack()[1].lineno + offset}"


def summary(groups):
    return [(g.line and g.line.rpartition("/")[2], g.library, g.nbytes, g.blocks) for g in groups]


def test_the_peak_its_lines_and_the_survivors(pool, cuda):
    earlier = cupy.empty(MIB, np.uint8)
    with bridges.track() as t:
        big, first = cuda.device_array(8 * MIB, np.uint8), here()
        small, second = [cupy.empty(MIB, np.uint8) for _ in range(3)], here()
        del big
        kept, third = bridges.device_array(2 * MIB, np.uint8), here()
        cuda.pinned_array(MIB)
    del earlier, small, kept
    assert t.peak_bytes == 12 * MIB
    assert summary(t.peak_lines) == [
        (first, NUMBA, 8 * MIB, 1),
        (second, "cupy", 3 * MIB, 3),
        (None, "cupy", MIB, 1),
    ]
    assert summary(t.survivors) == [(second, "cupy", 3 * MIB, 3), (third, NUMBA, 2 * MIB, 1)]
    assert [sum(s.live_bytes.values()) // MIB for s in t.timeline] == [1, 9, 10, 11, 12, 4, 6, 6]
    assert all(s.reserved_bytes >= sum(s.live_bytes.values()) for s in t.timeline)
    assert first in str(t) and first in t._repr_html_()


def test_lines_stay_apart_when_the_depth_of_the_call_varies(cuda):
    def inner():
        return bridges.device_array(1)

    inside = here(-2)
    bridges.install("cupy")
    with bridges.track() as t:
        kept = []
        for _ in range(5):
            kept.append(cuda.device_array(2))
            kept.append(inner())
            kept.append(bridges.device_array(3))
    assert [(line, nbytes) for line, _, nbytes, _ in summary(t.survivors)] == [
        (here(-2), 120),
        (here(-5), 80),
        (inside, 40),
    ]


def test_other_threads_and_nested_trackers(pool):
    kept = []
    with bridges.track() as outer:
        kept.append(cupy.empty(1))
        with bridges.track() as inner:
            thread = threading.Thread(target=lambda: kept.append(cupy.empty(2)))
            thread.start()
            thread.join()
    assert summary(inner.survivors) == [(here(-3), "cupy", 16, 1)]
    assert [group.nbytes for group in outer.survivors] == [16, 8]


def test_the_timeline_is_bounded_and_keeps_the_peak(monkeypatch):
    from bridges._inspect import recorder

    clock = iter(range(1, 10**9))
    monkeypatch.setattr(recorder, "perf_counter", lambda: next(clock) / 100)
    pool = bridges.install("cupy")
    with bridges.track() as t:
        for step in range(20_000):
            pool.allocate(MIB if step == 777 else 8).release()
    assert len(t.timeline) < 2100
    assert max(sum(s.live_bytes.values()) for s in t.timeline) == t.peak_bytes == MIB


def test_native_bytes_count_but_are_not_attributed():
    bridges.install("rmm")
    with bridges.track() as t:
        allocate("rmm", 8 * MIB)
        kept = allocate("rmm", MIB)
    assert (t.peak_bytes, t.survivors) == (8 * MIB, ())
    assert "not attributed" in str(t) and "Still live: 1.0 MiB" in str(t)
    del kept


def test_an_out_of_memory_error_names_the_lines(pool):
    bridges.install(limit="128MiB")
    with bridges.track(), pytest.raises(MemoryError) as caught:
        kept, line = cupy.empty(90 * MIB, np.uint8), here()
        cupy.empty(90 * MIB, np.uint8)
    assert line in str(caught.value) and kept.size


def test_the_plot_has_a_layer_for_each_library_and_the_reserved_line(pool):
    import matplotlib

    matplotlib.use("agg")
    with bridges.track() as t:
        arrays = allocate("numba", 3 * MIB), allocate("cupy", MIB)
    axes = t.plot()
    assert axes.get_legend_handles_labels()[1] == ["cupy", NUMBA, "reserved"]
    assert axes.get_ylabel() == "MiB" and axes.get_ylim()[1] >= len(arrays) * 2
    matplotlib.pyplot.close(axes.figure)


def test_misuse_is_explained():
    with pytest.raises(RuntimeError, match="install"), bridges.track():
        pass
    with pytest.raises(RuntimeError, match="with bridges.track"):
        bridges.track().peak_bytes  # noqa: B018


@pytest.mark.parametrize("name", ["rmm", "driver"])
def test_a_native_peak_counts_after_a_higher_one(name):
    bridges.install(name)
    allocate("rmm", 100 * MIB)
    with bridges.track() as outer:
        allocate("rmm", 50 * MIB)
        with bridges.track() as inner:
            allocate("rmm", 10 * MIB)
    peaks = bridges.snapshot().peak_bytes, outer.peak_bytes, inner.peak_bytes
    assert peaks == (100 * MIB, 50 * MIB, 10 * MIB)


def test_it_outlives_the_working_directory(tmp_path, monkeypatch):
    bridges.install("cupy")
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with bridges.track() as t:
        cupy.empty(1)
    assert t.peak_lines[0].line.endswith(here(-1))


def test_one_line_that_calls_several_functions_credits_the_right_one():
    def own_helper(length):
        return cupy.ndarray(length, "u1")

    library = {"__name__": "cupy.helpers", "cupy": cupy}
    exec("def helper(length): return cupy.ndarray(length, 'u1')", library)
    bridges.install("cupy")
    with bridges.track() as t:
        kept = [make(length) for make, length in ((library["helper"], 1), (own_helper, 2))]
    lines = {group.nbytes: int(group.line.rpartition(":")[2]) for group in t.survivors}
    first = own_helper.__code__.co_firstlineno
    assert lines == {1: first + 7, 2: first + 1} and kept
