"""Hearing when PyTorch begins and ends routing allocations to a private pool."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from bridges._arrays.routing import private_slabs, under_way
from bridges._cuda import api
from bridges._libraries import patches
from bridges._pool.device import device_pools
from bridges._pool.pauses import let_others_finish
from bridges._pool.turns import NUMBAS_SHARE

_BEGIN, _END = "_cuda_beginAllocate", "_cuda_endAllocateToPool"


def graph_classes() -> list[Any]:
    torch = sys.modules["torch"]
    newer = getattr(getattr(torch, "accelerator", None), "Graph", None)
    return [torch.cuda.CUDAGraph] + [newer] * (newer is not None)


def watch() -> None:
    """These calls have no hook. `torch.cuda.memory` keeps its own references to them."""
    compiled, memory = sys.modules["torch"]._C, sys.modules["torch.cuda.memory"]
    beginnings = [name for name in dir(compiled) if name.startswith(_BEGIN)]
    if not beginnings:
        raise AttributeError(f"torch._C has no {_BEGIN}...")
    for module in (compiled, memory):
        for name in (_END, *beginnings):
            if module is compiled or hasattr(module, name):
                patches.wrap(module, name, _end_routing if name == _END else _begin_routing)
    for graph in graph_classes():
        patches.wrap(graph, "capture_end", _end_capture)
        patches.wrap(graph, "capture_begin", _begin_capture)


def _begin_routing(original: Callable[..., Any], device: int, pool: object, *args: Any) -> Any:
    with _beginning((device, pool)):
        return original(device, pool, *args)


def _end_routing(original: Callable[..., Any], device: int, pool: object, *args: Any) -> Any:
    try:
        return original(device, pool, *args)
    finally:
        _end((device, pool))


def _begin_capture(original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    with _beginning((api.current_device(), id(graph))):
        return original(graph, *args, **kwargs)


def _end_capture(original: Callable[..., Any], graph: Any) -> Any:
    try:
        return original(graph)
    finally:
        _end((api.current_device(), id(graph)))


@contextlib.contextmanager
def _beginning(routing: tuple[int, object]) -> Iterator[None]:
    """Get other threads out of PyTorch's allocator before the routing begins."""
    try:
        under_way.append(routing)
        let_others_finish()
        yield
    except BaseException:
        _end(routing)
        raise


def _end(routing: tuple[int, object]) -> None:
    private_slabs.cache_clear()
    with contextlib.suppress(ValueError):
        under_way.remove(routing)
    for pool in () if under_way else device_pools:
        if pool.surplus.owed > pool.card_bytes // NUMBAS_SHARE:
            pool.look_at_surplus()
