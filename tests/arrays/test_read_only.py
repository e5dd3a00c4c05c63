"""Nothing writes to a view of a read-only array, from the host or from a kernel."""

import copy

import numpy as np
import pytest

import bridges
from tests.support import FAKE, MLIR, Exporter, address, allocate, numba_cuda

RECORD = np.dtype([("n", "i4"), ("inner", [("m", "i4")]), ("pair", "i4", 2)])


@pytest.fixture(autouse=True)
def _installed():
    bridges.install()


def test_a_read_only_array_stays_so(cuda):
    memory = allocate("cupy", 8)
    view = bridges.to_numba(Exporter(memory, data=(address(memory), True)))
    parts = (view[2:], view.reshape(2, 4), view.view("i1"), next(view.split(4)))
    for part in (view, *parts, bridges.to_numba(view)):
        assert part.__cuda_array_interface__["data"][1] is True
        with pytest.raises(ValueError, match="read-only"):
            part[:] = 0
        with pytest.raises(ValueError, match="read-only"):
            part.copy_to_device(np.zeros(part.shape, part.dtype))
    assert copy.deepcopy(view).__cuda_array_interface__["data"][1] is False
    assert bridges.to_numba(Exporter(memory)).__cuda_array_interface__["data"][1] is False
    if MLIR:
        return

    def copy_first(out, values):
        out[0] = values[0]

    with pytest.raises(Exception, match="readonly"):
        cuda.jit(copy_first)[1, 1](view, memory)
    for signature in ("(u1[:], u1[:])", "(u1[::1], u1[::1])"):
        cuda.jit(signature)(copy_first)[1, 1](memory, view)


def test_a_record_of_a_read_only_array_is_read_only_too(cuda):
    dtype = np.dtype([("n", "i4"), ("inner", [("m", "i4")]), ("pair", "i4", 2)])
    host = np.arange(8, dtype="i4").view(dtype)
    memory = cuda.to_device(host)
    described = {"shape": (2,), "typestr": dtype.str, "descr": dtype.descr}
    record = bridges.to_numba(Exporter(memory, data=(address(memory), True), **described))[1]
    assert (record["n"], record["inner"]["m"], record["pair"][1]) == (4, 5, 7)
    for part, key in ((record, "n"), (record["inner"], "m"), (record["pair"], 0)):
        assert part.__cuda_array_interface__["data"][1] is True
        with pytest.raises(ValueError, match="read-only"):
            part[key] = -1
        with pytest.raises(ValueError, match="read-only"):
            part.copy_to_device(np.zeros(part.shape, part.dtype))
    assert memory.copy_to_host().tobytes() == host.tobytes()
    bridges.to_numba(Exporter(memory, **described))[1]["n"] = -1
    assert memory.copy_to_host()["n"].tolist() == [0, -1]


def read_only(host):
    memory = numba_cuda().to_device(host)
    described = {"shape": host.shape, "typestr": host.dtype.str, "descr": host.dtype.descr}
    return bridges.to_numba(Exporter(memory, data=(address(memory), True), **described))


def kernel_of(statement):
    cuda = numba_cuda()
    names = {"cuda": cuda, "set_n": cuda.jit(set_n)}
    exec(f"def kernel(it, out): {statement}", names)
    return cuda.jit(names["kernel"])[1, 1]


def set_n(record):
    record.n = 1


ARGUMENTS = {
    "numbers": lambda: read_only(np.arange(4, dtype="i4")),
    "records": lambda: read_only(np.arange(8, dtype="i4").view(RECORD)),
    "record": lambda: ARGUMENTS["records"]()[1],
}

if not MLIR:  # That Numba checks no store, with or without us.

    @pytest.mark.parametrize(
        ("argument", "statement"),
        [
            ("numbers", "cuda.atomic.add(it, 0, 1)"),
            ("numbers", "cuda.atomic.exch(it[1:], 0, 1)"),
            ("numbers", "cuda.atomic.compare_and_swap(it, 0, 1)"),
            ("numbers", "cuda.stcg(it, 0, 1)"),
            ("records", "it[0].n = 1"),
            ("records", "it['n'][0] = 1"),
            ("record", "it['n'] = 1"),
            ("record", "it.inner.m = 1"),
            ("record", "it.pair[0] = 1"),
            ("record", "cuda.atomic.add(it.pair, 0, 1)"),
            ("record", "set_n(it)"),
        ],
    )
    def test_a_kernel_that_would_write_is_refused(argument, statement):
        with pytest.raises(Exception, match="readonly"):
            kernel_of(statement)(ARGUMENTS[argument](), 0)

    def test_an_array_that_is_passed_bare_stays_as_numba_has_it():
        view = ARGUMENTS["numbers"]()
        bare = Exporter(view, shape=(4,), typestr="<i4", data=(address(view), True))
        kernel_of("cuda.atomic.add(it, 0, 1)")(bare, 0)
        assert FAKE or view[0] == 1

    @pytest.mark.parametrize(
        ("argument", "statement"),
        [
            ("records", "out[0] = it[1]"),
            ("record", "out[0] = it"),
            ("record", "out[0].n = it.n; out[0].inner.m = it.inner.m; out[0].pair = it.pair"),
        ],
    )
    def test_a_kernel_may_read_records_and_store_them_elsewhere(cuda, argument, statement):
        out = cuda.to_device(np.zeros(1, RECORD))
        kernel_of(statement)(ARGUMENTS[argument](), out)
        assert FAKE or out.copy_to_host().view("i4").tolist() == [4, 5, 6, 7]
