"""Only a GPU proves stream safety, and only beside a twin that does corrupt."""

import itertools
import json

import cupy
import numpy as np
import pytest

import bridges
from tests.races import delay
from tests.rule.kit import Flag
from tests.support import MIB, POOLS, allocate, run

pytestmark = pytest.mark.gpu
OTHER_KINDS = [
    "a current stream",
    "a third thread",
    "per-thread",
    "a destroyed stream",
    "a raw address",
    "a tensor of Numba's array",
    "a tensor of CuPy's array",
    "a backward pass",
]


@pytest.mark.alone
@pytest.mark.parametrize("name", POOLS)
def test_the_race_matrix(name, record_property):
    done = run("-m", "tests.races", name)
    assert done.returncode == 0, done.stderr
    safe, unsafe = json.loads(done.stdout).values()
    print(name, safe, unsafe["trials"], sum(unsafe["wrong"].values()))
    assert safe["wrong"] == {}
    # cuMemFree waits for the device, so on the direct pool only PyTorch's own cache can race.
    sharing = [] if name == "direct" else ["numba", "cupy", "cuda.core", "rmm"]
    cells = [*itertools.product(sharing, sharing), ("torch", "torch")]
    cells += [("rmm natively", "numba")] if sharing else []
    cells += [("torch", "numba"), ("numba", "torch"), ("torch natively", "numba")] * (
        name in ("driver", "torch")
    )
    kinds = [f"{frees} > {allocates}" for frees, allocates in cells] + OTHER_KINDS * bool(sharing)
    expected = {f"{kind}, {size}" for kind in kinds for size in ("small", "large")}
    assert not expected - set(unsafe["wrong"]), "the trials cannot see these races"


@pytest.mark.parametrize("library", ["numba", "cupy"])
@pytest.mark.parametrize("nbytes", [MIB, 32 * MIB])
def test_a_drop_does_not_wait_for_its_kernel(caching_pool, cuda, library, nbytes):
    bridges.install(hold_limit="16MiB")
    array, stream = allocate(library, nbytes), cupy.cuda.Stream(non_blocking=True)
    launch = cuda.jit(lambda values: None)[1, 1, cuda.external_stream(stream.ptr)]
    launch(allocate(library, 8))
    gate = Flag(stream.ptr)
    launch(array)
    del array
    assert gate.set()


@pytest.mark.parametrize("named", [True, False])
def test_views_are_ordered_against_the_stream_named(cuda, named):
    @cuda.jit
    def copy(out, values):
        out[0] = values[0]

    bridges.install("cupy")
    cupys, loose = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    numbas = cuda.external_stream(loose.ptr) if named else cuda.stream()
    stream = numbas if named else None
    source, out = cupy.zeros(1), cuda.to_device(np.zeros(1))
    for value in (1, 2):  # the first pass loads the kernels, which waits for the device
        with cupys:
            delay(cupys, 50_000_000)
            source.fill(value)
            view = bridges.to_numba(source, stream=stream)
            delay(numbas, 50_000_000)
            copy[1, 1, numbas](out, view)
            result = bridges.to_cupy(out, stream=stream) + 0
            assert value == 1 or not cupys.done
            assert result.get()[0] == value
