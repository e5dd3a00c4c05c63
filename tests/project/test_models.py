"""The fake's allocators reserve what the real ones do."""

import itertools
import random

import pytest

from tests.fake.allocators import RmmSlabs, Slabs, TorchSlabs
from tests.support import script

REAL = {
    "cupy": """
        import cupy
        pool = cupy.cuda.MemoryPool()
        take, reserved = pool.malloc, pool.total_bytes
    """,
    "rmm": """
        import rmm
        pool = rmm.mr.PoolMemoryResource(rmm.mr.CudaMemoryResource(), initial_pool_size=0)
        take, reserved = lambda nbytes: rmm.DeviceBuffer(size=nbytes, mr=pool), pool.pool_size
    """,
    "torch": """
        import torch
        take = lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device="cuda")
        reserved = torch.cuda.memory_reserved
    """,
}
MODELS = {"cupy": Slabs, "rmm": RmmSlabs, "torch": TorchSlabs}


def play(take, give, reserved):
    """The reserved bytes after each step of one random trace."""
    rng, live, figures = random.Random(0), [], []
    for _ in range(300):
        if live and (len(live) > 24 or rng.random() < 0.45):
            give(live.pop(rng.randrange(len(live))))
        else:
            live.append(take(int(2 ** rng.uniform(8, 26))))
        figures.append(reserved())
    return figures


def modelled(library):
    addresses = itertools.count(1 << 32, 1 << 32)
    model = MODELS[library](lambda nbytes: next(addresses), None)
    return play(model.take, model.give, lambda: model.reserved)


@pytest.mark.gpu
@pytest.mark.parametrize("library", REAL)
def test_a_model_reserves_the_same_bytes_at_every_step(library):
    report = "    from tests.project.test_models import play; print(play(take, id, reserved))"
    assert script(REAL[library] + report) == f"{modelled(library)}\n"
