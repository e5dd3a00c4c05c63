"""Hearing when PyTorch begins and ends routing allocations to a private pool."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from bridges._clients import patches
from bridges._engine.pausing import pause
from bridges._interop.routing import under_way

_BEGIN, _END = "_cuda_beginAllocate", "_cuda_endAllocateToPool"


def watch() -> None:
    """These calls have no hook. `torch.cuda.memory` keeps its own references to them."""
    compiled, memory = sys.modules["torch"]._C, sys.modules["torch.cuda.memory"]
    beginnings = [name for name in dir(compiled) if name.startswith(_BEGIN)]
    if not beginnings:
        raise AttributeError(f"torch._C has no {_BEGIN}...")
    for module in (compiled, memory):
        for name in (_END, *beginnings):
            if module is compiled or hasattr(module, name):
                patches.wrap(module, name, _end if name == _END else _begin)
    patches.wrap(sys.modules["torch"].cuda.CUDAGraph, "capture_begin", _begin_capture)


def _begin(original: Callable[..., Any], device: int, pool: object, *args: Any) -> Any:
    with _about_to_begin():
        result = original(device, pool, *args)
        under_way.append((device, pool))
    return result


def _begin_capture(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _about_to_begin():
        return original(*args, **kwargs)


@contextlib.contextmanager
def _about_to_begin() -> Iterator[None]:
    """Keep other threads out of PyTorch's allocator until the routing has been noted."""
    token = object()
    try:
        under_way.append(token)
        with pause():  # This lets an allocation or a trim of ours that is under way finish.
            yield
    finally:
        with contextlib.suppress(ValueError):
            under_way.remove(token)


def _end(original: Callable[..., Any], device: int, pool: object, *args: Any) -> Any:
    try:
        return original(device, pool, *args)
    finally:
        if (device, pool) in under_way:
            under_way.remove((device, pool))
