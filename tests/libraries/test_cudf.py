"""Real cuDF, imported before and after `install()`."""

import pytest

from tests.support import CACHING_POOLS, script

pytestmark = [pytest.mark.gpu, pytest.mark.cudf]


@pytest.fixture(scope="module")
def trips(tmp_path_factory):
    from bridges._cli.bench import trips

    path = str(tmp_path_factory.mktemp("cudf") / "trips.parquet")
    trips.write(path)
    return path, trips.on_host(path).tolist()


@pytest.mark.xdist_group("trips")
@pytest.mark.parametrize("name", CACHING_POOLS)
@pytest.mark.parametrize("first", ["install", "import"])
def test_a_pipeline_on_50_million_rows_matches_pandas(trips, name, first):
    path, expected = trips
    steps = [f"bridges.install({name!r})", "import cudf"][:: 1 if first == "install" else -1]
    script(f"""
        import gc, numpy as np, bridges
        {"; ".join(steps)}
        from concurrent.futures import ThreadPoolExecutor
        from bridges._cli.bench import trips

        totals = trips.on_gpu({path!r})
        np.testing.assert_allclose(totals, {expected}, rtol=1e-6)
        gc.collect()  # Numba's compiler leaves the frames of a first launch in a cycle.
        now = bridges.snapshot()
        assert all(now.libraries[name].shared for name in ("numba", "cupy", "rmm"))
        assert now.peak_bytes > 16 * trips.ROWS and now.live_bytes < 1 << 20, now

        with ThreadPoolExecutor(4) as threads:
            lengths = threads.map(lambda _: len(cudf.read_parquet({path!r})), range(8))
            assert set(lengths) == {{trips.ROWS}}
        assert cudf.Series([1, 2, None]).apply(lambda x: x * 2 + 1).sum() == 8
    """)


@pytest.mark.parametrize("name", ["cupy", "rmm"])
def test_series_convert_are_named_and_recover(name):
    script(f"""
        import cudf, cupy, pytest, rmm, bridges
        rmm.set_logging_level(rmm.level_enum.off)
        pool = bridges.install({name!r}, limit="1GiB", hold_limit=0)
        with pytest.raises(ValueError, match="Series has nulls"):
            bridges.to_numba(cudf.Series([1, None]))
        with pytest.raises(TypeError, match="fixed-width"):
            bridges.to_numba(cudf.Series(["a"]))

        series = cudf.Series([1.0, 2.0, 3.0])
        view = bridges.to_numba(series)
        series[series > 0] = 9.0  # gives the Series another buffer
        others = [cudf.Series([7.0, 7.0, 7.0]) for _ in range(100)]
        assert view.copy_to_host().tolist() == [1, 2, 3]
        del others

        frames = {{"big": cudf.DataFrame({{"x": cupy.ones(75_000_000)}})}}
        largest = bridges.holders()[0]
        assert (largest.name, largest.nbytes, largest.library) == ("frames['big']", 6e8, "cudf")
        with pytest.raises(MemoryError, match="limit"):
            frames["big"] + 1
        pool.on_out_of_memory(lambda nbytes: frames.pop("big", None) is not None)
        assert len(cudf.Series(1.0, index=cudf.RangeIndex(70_000_000))) and not frames
    """)


def test_columns_that_two_frames_share_are_counted_once():
    script("""
        import cudf, cupy, bridges
        bridges.install()
        first = cudf.DataFrame({name: cupy.ones(1_000_000) for name in "ab"})
        second = first.copy(deep=False)
        second["c"] = cudf.Series(["x", None] * 500_000).astype("category")
        shared, own = bridges.holders()[:2]
        assert (shared.name, shared.other_names, shared.nbytes) == ("first", ("second",), 16e6)
        assert own.name == "second" and 1e6 < own.nbytes < 2e6, own
    """)
