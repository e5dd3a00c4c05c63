"""cudf-polars, cuML and XGBoost give the same results, and share the pool or are named."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import script

pytestmark = [pytest.mark.gpu, pytest.mark.cudf]
START = """
        import bridges, numpy as np
        from tests.support import MIB
        rows = np.random.default_rng(0).random((2_000_000, 16), "f4")
        def named(name):
            return sum(part.nbytes for part in bridges.snapshot().card if name in part.name)
"""
POLARS = """
        import polars as pl, rmm
        frame = pl.LazyFrame({"key": np.arange(8_000_000) % 7, "value": np.arange(8_000_000)})
        query = frame.filter(pl.col("value") % 3 > 0).group_by("key").sum().sort("key")
"""
XGBOOST = """
        import xgboost
        data = xgboost.QuantileDMatrix(rows, rows[:, 0] * rows[:, 1])
        model = xgboost.train({"device": "cuda"}, data, 5)
        print(model.predict(xgboost.DMatrix(rows[:5])).tolist())
"""


def same_without_and_with(program, check, pool="auto"):
    programs = f"{START}{program}", f"{START}        bridges.install({pool!r}){program}{check}"
    with ThreadPoolExecutor(2) as threads:
        without, with_us = threads.map(script, programs)
    assert without and without == with_us


def test_cudf_polars_is_named():
    same_without_and_with(
        POLARS + "        print(query.collect(engine=pl.GPUEngine(raise_on_fail=True)).rows())",
        """
        assert named("cudf-polars") > 128 * MIB and "in-memory" in str(bridges.snapshot())""",
    )


def test_cudf_polars_shares_in_the_way_that_we_tell():
    same_without_and_with(
        f"""{POLARS}
        resource = rmm.mr.get_current_device_resource()
        engine = pl.GPUEngine(executor="in-memory", memory_resource=resource, raise_on_fail=True)
        print(query.collect(engine=engine).rows())""",
        """
        assert bridges.snapshot().peak_bytes > 100 * MIB, bridges.snapshot()""",
    )


def test_cuml_shares():
    same_without_and_with(
        """
        import cuml
        fit = cuml.LinearRegression().fit(rows, rows @ np.arange(16, dtype="f4"))
        means = cuml.KMeans(n_clusters=2, init=rows[:2], n_init=1, max_iter=5).fit(rows)
        nearest = cuml.neighbors.NearestNeighbors(n_neighbors=3).fit(rows).kneighbors(rows[:4])[1]
        print(np.abs(fit.coef_.round()).tolist(), f"{means.inertia_:.3g}", nearest.tolist())""",
        """
        now = bridges.snapshot()
        assert now.peak_bytes > rows.nbytes and now.libraries["rmm"].shared, now""",
    )


def test_xgboost_is_named():
    same_without_and_with(XGBOOST, """        assert named("XGBoost") > rows.size""")


def test_xgboost_shares_in_the_way_that_we_tell():
    same_without_and_with(
        f"\n        import xgboost; xgboost.set_config(use_cuda_async_pool=True){XGBOOST}",
        """        assert named("natively from the driver") > rows.size, bridges.snapshot()""",
        "driver",
    )
