"""New Numba arrays, over the pool's memory or over somebody else's."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from bridges._api.loaded import loaded
from bridges._arrays import foreign, layout
from bridges._arrays.owners import GivenOwner
from bridges._arrays.pointers import pointer_owning
from bridges._base import packages
from bridges._base.sizes import address
from bridges._cuda import api
from bridges._pool.allocate import allocate, allocate_exposed
from bridges._pool.installed import installed

# Compiled code reaches these two without looking a name up.
_installed, _loaded = installed, loaded


def device_array(
    shape: Any, dtype: Any = np.float64, strides: Any = None, order: str = "C", stream: Any = 0
) -> Any:
    """An uninitialized Numba array from the pool: `numba.cuda.device_array`, but faster."""
    return _device_array(shape, dtype, strides, order, stream)


def _device_array(shape: Any, dtype: Any, strides: Any, order: str, stream: Any) -> Any:
    state = _installed.pool
    if state is None and packages.simulated():
        simulator = packages.require("numba")
        return simulator.device_array(shape, dtype, strides=strides, order=order, stream=stream)
    arrays = _loaded.numba()
    template = arrays.template_for_new(shape, dtype, strides, order)
    if template.start:
        raise ValueError(f"a new array cannot have negative strides: {template.strides}")
    stream = arrays.numba.stream(stream) if stream else 0
    if state is None:
        api.start()
        make = arrays.numba.module("api").device_array
        return make(template.shape, template.dtype, template.strides, order, stream)
    pool = state.here()
    if pool.held.is_safe:
        block = allocate(pool, template.nbytes, arrays.library, None)
    else:
        block = allocate_exposed(pool, template.nbytes, arrays.library, stream or None)
    return arrays.build(template, pointer_owning(arrays.pointer_class, block, pool.device), stream)


def device_array_from_ptr(
    ptr: int,
    nelem: Any,
    dtype: Any = np.float64,
    finalizer: Callable[[], object] | None = None,
    *,
    owner: object = None,
    strides: Any = None,
    stream: Any = 0,
) -> Any:
    """A Numba array over GPU memory that is someone else's. `nelem` is a count or a shape.

    `finalizer` is called once, as soon as the array and all its views are gone. `owner` is kept
    alive until then, and until the kernels that had the array have ended. A bare `np.datetime64`
    means milliseconds.
    """
    arrays = loaded.numba()
    ptr = address(ptr, "ptr")
    if finalizer is not None and not callable(finalizer):
        raise TypeError(f"finalizer must be callable, not {finalizer!r}")
    if np.dtype(dtype) == np.dtype("M8"):
        dtype = "M8[ms]"
    span = layout.checked(nelem, dtype, strides, "C")
    stream = arrays.numba.stream(stream)
    device = foreign.checked_memory(ptr, span)
    keeps = GivenOwner(owner, ptr + span.start, span.nbytes)
    template = arrays.template(span.dtype, span.strides, "C", *span.shape)
    array = arrays.view(template, ptr, stream, device, keeps)
    if finalizer is not None:
        weakref.finalize(keeps, finalizer)
    return array
