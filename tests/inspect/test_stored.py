"""What users pickled with an earlier release still opens, whole.

The files in `stored` were written on the fake driver, with 1 MiB live in Numba, 2 MiB in CuPy and
4 MiB in RMM, under a limit of 64 MiB. Format 1 is that of commit 9d284c5. Format 2 is that of
commit fdfe183, and there a tensor of 8 MiB was live too. They are never rewritten.
"""

import pickle

import cupy
import pytest
from numba.cuda.cudadrv.driver import CudaAPIError

import bridges
from tests.support import MIB, ROOT


def load(name, version=1):
    return pickle.loads((ROOT / "tests" / "stored" / f"v{version}_{name}.pickle").read_bytes())


def test_a_snapshot_opens_whole():
    old = load("snapshot")
    assert type(old) is bridges.Snapshot and (old.pool, old.source, old.device) == ("rmm", "rmm", 0)
    assert (old.live_bytes, old.native_bytes, old.held_bytes) == (7 * MIB, 4 * MIB, 1000)
    assert (old.reserved_bytes, old.peak_bytes) == (7 * MIB + 1000, 7 * MIB + 1000)
    assert (old.limit_bytes, old.card_total_bytes) == (64 * MIB, 2048 * MIB)
    assert [(block.nbytes, block.library, block.serial, block.line) for block in old.blocks] == [
        (MIB, "numba", 1, None),
        (2 * MIB, "cupy", 2, "train.py:1"),
    ]
    assert old.libraries["rmm"].shared and not old.libraries["rmm"].stream_safe
    assert old.card == () and "other" in str(old)
    assert (old.nrt.leaked, old.nrt.mi_leaked) == (2, 1)
    assert "limit 64.0 MiB" in str(old) and "limit 64.0 MiB" in old._repr_html_()
    assert pickle.loads(pickle.dumps(old)) == old and (old - old).live_bytes == 0


def test_a_snapshot_with_the_parts_of_the_card_opens_whole():
    old = load("snapshot", 2)
    assert type(old) is bridges.Snapshot and (old.pool, old.source) == ("rmm", "torch")
    assert (old.live_bytes, old.held_bytes, old.limit_bytes) == (7 * MIB, 1000, 64 * MIB)
    assert [(block.nbytes, block.library, block.line) for block in old.blocks] == [
        (MIB, "numba", None),
        (2 * MIB, "cupy", "train.py:1"),
        (4 * MIB, "rmm", None),
    ]
    assert (old.card[0].name, old.card[0].nbytes) == ("PyTorch's tensors", 8 * MIB)
    assert sum(part.nbytes for part in old.card) == old.card_total_bytes - old.card_free_bytes
    assert old.libraries["torch"].shared and "outside the pool 8.0 MiB" in str(old)
    assert "live: cupy" in old._repr_html_() and pickle.loads(pickle.dumps(old)) == old


@pytest.mark.parametrize("version", [1, 2])
def test_a_difference_of_snapshots_is_still_one(version):
    assert "6.0 MiB allocated since" in str(load("difference", version))


@pytest.mark.parametrize(
    ("name", "also", "nbytes"),
    [
        ("cupy", cupy.cuda.memory.OutOfMemoryError, 60 * MIB),
        ("numba", CudaAPIError, 60 * MIB),
        ("plain", MemoryError, 65 * MIB),
    ],
)
@pytest.mark.parametrize("version", [1, 2])
def test_an_error_opens_whole(version, name, also, nbytes):
    error = load(f"{name}_error", version)
    assert isinstance(error, bridges.OutOfMemoryError) and isinstance(error, also)
    assert (error.nbytes, error.live_bytes, error.cause) == (nbytes, 7 * MIB, "limit")
    assert "2.0 MiB in 1 cupy block(s) from train.py:1" in str(error)
