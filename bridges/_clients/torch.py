"""PyTorch: it joins the driver's pool natively, or keeps a cache that we can empty.

Its pluggable allocator is not used, because it ignores `record_stream`.
"""

from __future__ import annotations

import os
import re
import sys

from bridges._clients import patches
from bridges._cuda.memory import StreamOrderedPool
from bridges._policy.client import Client, clients
from bridges._policy.state import PoolState
from bridges._reports.snapshot import LibraryRecord
from bridges.errors import StateError

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # in PyTorch's order of precedence
_BACKEND = "cudaMallocAsync"
_CHOSE_A_BACKEND = re.compile(r"backend\s*:|expandable_segments\s*:\s*True")

_changed: tuple[str, str | None] | None = None  # the variable that we set, and its earlier value


def prepare(pool: PoolState | None) -> None:
    """Set the backend that PyTorch reads on import, if it can join `pool`; else take that back."""
    global _changed
    if _changed:
        name, before = _changed
        if os.environ.get(name) == _with_backend(before):
            del os.environ[name]
            if before is not None:
                os.environ[name] = before
        _changed = None
    if pool is None or not pool.draws_on(StreamOrderedPool) or "torch" in sys.modules:
        return
    if not any(_CHOSE_A_BACKEND.search(os.environ.get(name, "")) for name in _VARIABLES):
        name = next((name for name in _VARIABLES if name in os.environ), _VARIABLES[0])
        _changed = name, os.environ.get(name)
        os.environ[name] = _with_backend(os.environ.get(name))


def _with_backend(settings: str | None) -> str:
    return ",".join(filter(None, (settings, f"backend:{_BACKEND}")))


def uses_the_drivers_pool() -> bool:
    client = clients.get("torch")
    return isinstance(client, TorchClient) and client.backend() == _BACKEND


class TorchClient(Client):
    optional = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._torch = sys.modules["torch"]
        prepare(None)  # It has been read, and child processes should not inherit it.
        with patches.feature(self, patches.CAPTURES):
            cuda = self._torch.cuda
            patches.watch_captures(cuda.CUDAGraph, "capture_begin", lambda _: cuda.current_stream())

    def backend(self) -> str | None:
        return self._torch.cuda.get_allocator_backend() if self._torch.version.cuda else None

    def attach(self, pool: PoolState) -> None:
        backend = self.backend()
        if backend is None:
            raise StateError("this PyTorch was built without CUDA. Install a CUDA build.")
        if not pool.draws_on(StreamOrderedPool):
            remedy = 'call install("driver") before importing torch'
        elif backend != _BACKEND:
            remedy = (
                f'its backend is "{backend}": call install("driver") before importing torch, '
                f"with no other backend chosen, or set {_VARIABLES[0]}=backend:{_BACKEND}"
            )
        else:
            return
        raise StateError(
            "PyTorch keeps its own cache, which is emptied when the pool runs out. "
            f"To share, {remedy}."
            + " numba-cuda-mlir imports torch by itself."
            * ("numba_cuda_mlir" in sys.modules)
        )

    def status(self, pool: PoolState, device: int) -> LibraryRecord:
        reason = "allocates natively, outside the limit; pass tensors to kernels through to_numba()"
        return LibraryRecord(shared=True, stream_safe=False, recovers=False, reason=reason)

    def empty_cache(self, device: int) -> None:
        if self._torch.cuda.is_initialized():
            self._torch.cuda.empty_cache()
