"""Made-up taxi trips, and a sum over each district. The GPU tests run this too."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda

ROWS, ZONES = 50_000_000, 250
_HOUR_NS = 3600 * 10**9
_EPOCH = np.datetime64(0, "ns")
_HOUR = np.timedelta64(_HOUR_NS, "ns")


def write(path: str, rows: int = ROWS) -> None:
    import pandas

    rng = np.random.default_rng(0)
    columns = {
        "start": (1_700_000_000 * 10**9 + rng.integers(0, 1000 * _HOUR_NS, rows)).view("M8[ns]"),
        "zone": rng.integers(0, ZONES, rows, np.int32),
        "km": rng.random(rows, np.float32) * 20,
    }
    pandas.DataFrame(columns, copy=False).to_parquet(path, compression=None, use_dictionary=False)


def _zones(frames: Any) -> Any:
    zone = np.arange(ZONES, dtype=np.int32)
    return frames.DataFrame({"zone": zone, "district": zone % 12})


def _price(fares: Any, starts: Any, km: Any) -> None:
    row = cuda.grid(1)
    if row < fares.size:
        hour = int((starts[row] - _EPOCH) / _HOUR) % 24
        fares[row] = 3 + km[row] * (2.5 if hour < 6 else 2.0)


price = cuda.jit(_price)


def on_gpu(path: str) -> Any:
    import cudf
    import cupy

    trips = cudf.read_parquet(path)
    trips = trips[trips["km"] > 2].reset_index(drop=True)
    fares = cuda.device_array(len(trips), np.float64)
    price[len(trips) // 256 + 1, 256](
        fares, *map(cuda.as_cuda_array, (trips["start"], trips["km"]))
    )
    trips["fare"] = cupy.log1p(cupy.asarray(fares))
    totals = trips.merge(_zones(cudf), on="zone").groupby("district")["fare"].sum()
    return totals.sort_index().to_pandas()


def on_host(path: str) -> Any:
    import pandas

    trips = pandas.read_parquet(path)
    trips = trips[trips["km"] > 2]
    rate = np.where(trips["start"].dt.hour < 6, 2.5, 2.0)
    trips = trips.assign(fare=np.log1p(3 + trips["km"] * rate))
    return trips.merge(_zones(pandas), on="zone").groupby("district")["fare"].sum().sort_index()
