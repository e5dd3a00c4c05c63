"""Making a Numba view of any GPU array."""

from __future__ import annotations

from typing import Any

from bridges._arrays import foreign, owners
from bridges._arrays.numba_arrays import Arrays
from bridges._arrays.ordering import order
from bridges._arrays.pointers import block_of
from bridges._pool.uses import fix_last_owner


def view_for(arrays: Arrays, array: Any, consumer: int, numbas_stream: Any) -> Any:
    """The stream `consumer` is made to wait for the array. The view carries `numbas_stream`."""
    it = foreign.describe(array, consumer)
    template = arrays.template(it.dtype, it.strides, "C", *it.shape)
    keeps = owners.keep(array, it.ptr + template.start, template.nbytes, it.capsule)
    device = owners.place_of(keeps)[0]
    fix_last_owner(block_of(keeps))
    if it.stream is not None:
        order(it.stream, consumer, device)
    view = arrays.view(template, it.ptr, numbas_stream, device, keeps)
    return arrays.read_only(view) if it.read_only else view
