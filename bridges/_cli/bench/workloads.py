"""Programs whose peak memory is measured. Run as a module, it measures one under one set-up."""

from __future__ import annotations

import importlib
import itertools
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
from numba import cuda

import bridges
from bridges._base.sizes import GIB
from bridges._cli.bench import peers, pipelines
from bridges._cli.console import CardPeak, wait_for_turn
from bridges._cuda import api

TORCH_FIRST, TORCH_LATER = "install(), PyTorch started first", "install(), PyTorch started later"
EXPANDABLE, DRIVER = 'install("torch"), expandable segments', 'install("driver") before the imports'
TURNS, STAGES, STAGES_WITH_TORCH = "turns", "stages", "stages with torch"
LARGE_TURNS, JAX_TURNS = "large turns", "turns with jax"
TRAINING, IMAGES, BUFFERS = "training", "images", "buffers"
_POOL_OF = {peers.PLAIN: "auto", TORCH_FIRST: "auto", TORCH_LATER: "auto", EXPANDABLE: "torch"}
_FOUR = "numba", "torch", "cupy", "rmm"


def turn_bytes() -> int:
    api.start()
    return min(4 * GIB, api.card_bytes(0) // 16 // 4096 * 4096)


def _new(library: str, nbytes: int) -> Any:
    if library == "numba":
        return cuda.device_array(nbytes, np.uint8)
    if library == "cupy":
        return cupy.empty(nbytes, np.uint8)
    module = importlib.import_module(library)
    if library == "torch":
        return module.empty(nbytes, dtype=module.uint8, device="cuda")
    if library == "jax":
        return module.numpy.zeros(nbytes // 4, np.float32).block_until_ready()
    return module.DeviceBuffer(size=nbytes)


def _stages(stages: Sequence[tuple[str, int]], nbytes: int) -> int:
    """The peak when each library in turn makes `nbytes` in so many arrays, and drops them."""
    with CardPeak() as peak:
        for library, count in (*stages, *stages):
            arrays = [_new(library, nbytes // count) for _ in range(count)]
            peak.sample()
            del arrays
    return peak.nbytes


def _turns(libraries: Sequence[str], nbytes: int) -> int:
    return _stages([(library, 1) for library in libraries], nbytes)


def _large_turns() -> int:
    nbytes = api.card_bytes(0) * 6 // 10 // 4096 * 4096
    with CardPeak() as peak:
        for library in itertools.chain(*itertools.permutations(_FOUR)):
            array = _new(library, nbytes)
            peak.sample()
            del array
    return peak.nbytes


def most_live_bytes() -> int:
    return turn_bytes() * 5 // 2


def _pipeline(program: Callable[..., None], *arguments: int) -> int:
    with CardPeak() as peak:
        program(peak.sample, *arguments)
    return peak.nbytes


_WORKLOADS: dict[str, Callable[[], int]] = {
    TURNS: lambda: _turns(_FOUR, turn_bytes()),
    STAGES: lambda: _stages([("cupy", 4), ("numba", 2), ("cupy", 1)], 2 * turn_bytes()),
    STAGES_WITH_TORCH: lambda: _stages([("cupy", 4), ("numba", 2), ("torch", 1)], 2 * turn_bytes()),
    LARGE_TURNS: _large_turns,
    TRAINING: lambda: _pipeline(pipelines.train_with_a_cupy_step),
    IMAGES: lambda: _pipeline(pipelines.process_growing_images),
    BUFFERS: lambda: _pipeline(pipelines.churn_buffers, most_live_bytes()),
    JAX_TURNS: lambda: _turns(("jax", "numba", "cupy"), turn_bytes()),
}


def _peak(setup: str, workload: str) -> int | None:
    """None if the workload runs out of memory."""
    if setup == EXPANDABLE:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    if setup == DRIVER:
        bridges.install("driver")
    library = importlib.import_module("jax" if workload == JAX_TURNS else "torch")
    if workload in (TURNS, LARGE_TURNS, BUFFERS):
        importlib.import_module("rmm")
    wait_for_turn()
    if setup == TORCH_FIRST:
        _new("torch", 4096)
    if setup in _POOL_OF:
        bridges.install(_POOL_OF[setup])
    if setup == peers.RMM_PLUGIN and workload != JAX_TURNS:
        allocator = importlib.import_module("rmm.allocators.torch").rmm_torch_allocator
        library.cuda.memory.change_current_allocator(allocator)
    api.start()
    with peers.using(setup if setup in peers.PEERS else peers.BUILT_IN):
        try:
            return _WORKLOADS[workload]()
        except Exception as error:  # Each library has an error of its own for this.
            if isinstance(error, MemoryError) or re.search("(?i)out.of.memory", str(error)):
                return None
            raise


if __name__ == "__main__":
    print(json.dumps(_peak(*sys.argv[1:])))
