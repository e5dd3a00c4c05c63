"""Calling CuPy's `MemoryHook`s for the arrays that we serve, as its own pool would.

Nothing here runs while no hook is set. Hooks belong to the thread that set them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cupy.cuda import memory_hook

from bridges._arrays.cupy_memory import SharedMemory
from bridges._cuda import api
from bridges._libraries import patches
from bridges._pool.device import device_pools

_CUPYS_ROUNDING = 512

entered: list[object] = []  # The hooks that are set, in any thread.


class _Filter:
    """Stands for a hook in CuPy's own list.

    Where CuPy's pool is our source, it would report the regions that we take and give back as if
    they were arrays. Only its requests to the card are passed on then.
    """

    def __init__(self, hook: Any) -> None:
        self.hook = hook

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("malloc_", "free_")):
            if any(pool.is_locked_here() for pool in device_pools):
                return lambda **_: None
        return getattr(self.hook, name)


def watch() -> None:
    patches.wrap(memory_hook.MemoryHook, "__exit__", _exit)
    patches.wrap(memory_hook.MemoryHook, "__enter__", _enter)
    for hook in _of_this_thread():
        _add(hook)


def allocate(take: Callable[[int], Any], nbytes: int) -> Any:
    hooks, pointer = _of_this_thread(), None
    request = {"device_id": api.current_device(), "size": nbytes, "mem_size": _rounded(nbytes)}
    for hook in hooks:
        hook.malloc_preprocess(**request)
    try:
        pointer = take(nbytes)
        return pointer
    finally:
        ptr, identity = (0, 0) if pointer is None else (pointer.ptr, id(pointer.mem))
        for hook in hooks:
            hook.malloc_postprocess(**request, mem_ptr=ptr, pmem_id=identity)


def _report_free(memory: Any) -> None:
    hooks = _of_this_thread() if memory.ptr else []
    where = {"device_id": memory.device_id, "mem_ptr": memory.ptr, "pmem_id": id(memory)}
    for step in ("free_preprocess", "free_postprocess"):
        for hook in hooks:
            getattr(hook, step)(**where, mem_size=_rounded(memory.size))


def _rounded(nbytes: int) -> int:
    return nbytes + -nbytes % _CUPYS_ROUNDING


def _of_this_thread() -> list[Any]:
    hooks = memory_hook.get_memory_hooks() if memory_hook._has_memory_hooks() else {}
    return [hook.hook if type(hook) is _Filter else hook for hook in hooks.values()]


def _add(hook: Any) -> None:
    memory_hook.get_memory_hooks()[hook.name] = _Filter(hook)
    entered.append(hook)
    SharedMemory.__del__ = _report_free


def _enter(original: Callable[..., Any], hook: Any) -> Any:
    result = original(hook)
    _add(hook)
    return result


def _exit(original: Callable[..., Any], hook: Any, *error: Any) -> Any:
    if hook in entered:
        entered.remove(hook)
        if not entered:
            del SharedMemory.__del__
            if entered:  # Another thread has just set one.
                SharedMemory.__del__ = _report_free
    return original(hook, *error)
