"""Hearing of the calls by which a program measures, empties or sets up PyTorch's allocator."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from bridges._arrays import routing
from bridges._libraries import patches, raw_calls
from bridges._libraries.torch import cap
from bridges._libraries.torch.source import Calls, TorchSource
from bridges._pool.device import DevicePool, device_pools
from bridges._pool.installed import installed
from bridges._pool.library import Library
from bridges._pool.recovery import drain_all
from bridges._pool.settings import follow_terms

Function = Callable[..., Any]


def begin(library: Library, calls: Calls) -> None:
    """Some versions lack some of these calls, and then no program can make them."""
    torch = sys.modules["torch"]
    wrappers: dict[str, Function] = {
        "_cuda_emptyCache": functools.partial(_empty_cache, library),
        "_accelerator_emptyCache": functools.partial(_empty_cache, library),
        "_cuda_memoryStats": _without_held_blocks,
        "_accelerator_getDeviceStats": _without_held_blocks,
        "_cuda_setMemoryFraction": functools.partial(_set_fraction, calls),
        "_cuda_setDevice": functools.partial(_set_device, calls),
        "_cuda_getMemoryFraction": functools.partial(_get_fraction, calls),
        "_cuda_cudaCachingAllocator_enable": functools.partial(_switch_cache, calls),
        "_cuda_attach_out_of_memory_observer": functools.partial(_observe, calls),
    }
    for name, wrapper in wrappers.items():
        if hasattr(torch._C, name):
            patches.wrap(torch._C, name, wrapper)
    storages = torch.UntypedStorage
    if hasattr(storages, "_share_cuda_"):
        patches.wrap(storages, "_share_cuda_", _send)
        receive = functools.partial(_receive, storages._new_shared_cuda)
        patches.Patch(storages, "_new_shared_cuda").apply(staticmethod(receive))
    if hasattr(torch.cuda, "MemPool"):
        patches.wrap(torch.cuda.MemPool, "__init__", functools.partial(_make_pool, calls))


def _send(original: Function, storage: Any) -> Any:
    handle = original(storage)
    raw_calls.note_shared(storage.data_ptr())
    return handle


def _receive(original: Function, *args: Any, **kwargs: Any) -> Any:
    storage = original(*args, **kwargs)
    raw_calls.note_shared(storage.data_ptr())
    return storage


def _empty_cache(library: Library, original: Function, *args: Any) -> Any:
    """Whoever calls this expects the card to get what was freed, also if we still hold it."""
    try:
        if library.pool is None or routing.under_way:
            return original(*args)
        drain_all(wait=False, with_pinned=False)
        result = original(*args)
        # If that has freed anything it has also waited for the device, so more may be done.
        for pool in library.pool.opened():
            if pool.held.count() > pool.held.kept.count and pool.streams.become_idle(False):
                pool.drain()
                original(*args)
        return result
    finally:
        routing.private_slabs.cache_clear()


def _without_held_blocks(original: Function, device: int) -> Any:
    """People choose a batch size by `memory_allocated()`, so a freed array must not count."""
    figures = original(device)
    for pool in _drawing_on_torch():
        if pool.device == device and "allocated_bytes" in figures:
            held = pool.locked(pool.held.regions)
            nbytes = sum(region.size for region in held if isinstance(region.source, TorchSource))
            figures["allocated_bytes"]["all"]["current"] -= nbytes
    return figures


def _set_fraction(calls: Calls, original: Function, fraction: float, device: int) -> None:
    original(fraction, device)
    if device in calls.users_fractions:
        calls.users_fractions[device] = fraction
        _share_out_again(calls)
    _follow_setting()


def _set_device(calls: Calls, original: Function, device: int) -> None:
    original(device)
    if device not in calls.users_fractions:
        _share_out_again(calls)


def _share_out_again(calls: Calls) -> None:
    if calls.users_fractions and installed.pool is not None:
        cap.share_out(installed.pool)


def _get_fraction(calls: Calls, original: Function, device: int) -> Any:
    return calls.users_fractions[device] if device in calls.users_fractions else original(device)


def _switch_cache(calls: Calls, original: Function, is_on: bool) -> None:
    """No block of ours may be on its way to or from PyTorch while that changes."""

    def switch(pools: list[DevicePool]) -> None:
        if pools:
            pools[0].locked(switch, pools[1:])
        else:
            original(is_on)
            calls.is_caching = None if is_on else False

    switch(_drawing_on_torch())
    _follow_setting()


def _follow_setting() -> None:
    for pool in _drawing_on_torch():
        follow_terms(pool)
        pool.call_held(pool.held.place_again)


def _observe(calls: Calls, original: Function, *args: Any) -> None:
    calls.minds_refusals = True
    original(*args)


def _make_pool(calls: Calls, original: Function, *args: Any, **kwargs: Any) -> None:
    if inspect.signature(original).bind(*args, **kwargs).arguments.get("use_on_oom"):
        calls.minds_refusals = True
    original(*args, **kwargs)


def _drawing_on_torch() -> list[DevicePool]:
    return [
        pool
        for pool in device_pools
        if any(isinstance(source, TorchSource) for source in pool.supply.sources())
    ]
