"""Faster forms of the methods of numba-cuda's arrays. Each leaves any unusual call to Numba."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bridges._arrays import layout
from bridges._arrays.arguments import Arguments, Work
from bridges._arrays.contexts import Contexts
from bridges._arrays.numba_arrays import Arrays, Template
from bridges._arrays.pointers import Pointer, part_of
from bridges._cuda.context import device_of
from bridges._libraries.numba.filling import can_fill, fill

Function = Callable[..., Any]
_BAD_ARGUMENTS = TypeError, ValueError, LookupError  # Numba has errors of its own for these.
_ndarray, _part = np.ndarray, layout.part  # Compiled code reaches these without a look-up.


class Methods:
    """Each public method takes one of Numba's, and gives its replacement."""

    def __init__(self, arrays: Arrays, contexts: Contexts, arguments: Arguments) -> None:
        self._arrays, self._contexts, self._arguments = arrays, contexts, arguments
        self._driver = arrays.numba.driver

    def constructor(self, original: Function) -> Function:
        """Every reshaped, flattened or transposed array is made by this."""

        def construct(
            array: Any, shape: Any, strides: Any, dtype: Any, stream: Any = 0, gpu_data: Any = None
        ) -> None:
            if not self._construct(array, shape, strides, dtype, stream, gpu_data):
                original(array, shape, strides, dtype, stream, gpu_data)

        return functools.update_wrapper(construct, original)

    def get_item(self, original: Function) -> Function:
        def get_item(array: Any, item: Any) -> Any:
            part = self._slice(array, item)
            return original(array, item) if part is None else part

        return functools.update_wrapper(get_item, original)

    def set_item(self, original: Function) -> Function:
        def set_item(array: Any, key: Any, value: Any, stream: Any = 0) -> None:
            if not self._fill(array, key, value, stream or array.stream):
                original(array, key, value, stream)

        return functools.update_wrapper(set_item, original)

    def copy_to_device(self, original: Function) -> Function:
        def copy_to_device(array: Any, ary: Any, stream: Any = 0) -> None:
            if not self._copy(array, ary, stream or array.stream):
                original(array, ary, stream)

        return functools.update_wrapper(copy_to_device, original)

    def _construct(
        self, array: Any, shape: Any, strides: Any, dtype: Any, stream: Any, pointer: Any
    ) -> bool:
        is_plain = type(shape) is tuple and type(strides) is tuple and len(shape) == len(strides)
        if pointer is None or not is_plain or type(array) is not self._arrays.array_class:
            return False
        try:
            template = self._arrays.template(dtype, strides, "C", *shape)
        except _BAD_ARGUMENTS:
            return False
        if not (template.nbytes and template.is_forwards):
            return False
        vars(array).update(template.attributes, gpu_data=pointer, stream=stream)
        return True

    def _slice(self, array: Any, key: Any) -> Any:
        """A part that has an axis, is not empty and runs forwards; or else None."""
        arrays, data = self._arrays, array.gpu_data
        if type(array) is not arrays.array_class or not isinstance(data, Pointer):
            return None
        whole = array._dummy  # Numba goes by this, whatever has been assigned to the array.
        try:
            offset, shape, strides = _part(whole.shape, whole.strides, key)
        except _BAD_ARGUMENTS:
            return None
        if not shape or min(whole.strides) <= 0:
            return None
        template = arrays.template_of(shape, strides, array.dtype)
        if not (template.nbytes and template.is_forwards):
            return None
        if (1 in shape or len(shape) > 1) and not _has_only_ranges(key):
            flags = template.attributes["_dummy"].flags
            if 1 in shape or (flags["F_CONTIGUOUS"] and not flags["C_CONTIGUOUS"]):
                return None  # Numba gives such a part other strides than NumPy does.
        self._contexts.current()
        return arrays.build(template, part_of(data, offset, template.nbytes), array.stream)

    def _fill(self, array: Any, key: Any, value: Any, stream: Any) -> bool:
        is_plain = not stream or type(stream) is self._driver.Stream
        part = self._slice(array, key) if is_plain and can_fill(array.dtype, value) else None
        if part is None or not (part.ndim == 1 or _is_dense(part)):
            return False
        if part.ndim > 1:
            flat: Template = self._arrays.template_for_new(part.size, part.dtype, None, "C")
            part = self._arrays.build(flat, part.gpu_data, 0)
        fill(part, value, stream)
        if not stream:  # Numba waits in this case too.
            self._driver.driver.cuStreamSynchronize(0)
        return True

    def _copy(self, array: Any, source: Any, stream: Any) -> bool:
        """Between two dense arrays of one layout, of which the second may be on the host."""
        is_on_host = type(source) is _ndarray
        if not (is_on_host or type(source) is self._arrays.array_class):
            return False
        if (source.shape, source.strides, source.dtype) != (
            array.shape,
            array.strides,
            array.dtype,
        ):
            return False
        if not (
            source.size and _is_dense(array) and (not stream or type(stream) is self._driver.Stream)
        ):
            return False
        self._contexts.current()
        handle = int(stream.handle or 0) if stream else 0
        work = Work.__new__(Work)
        work.start(device_of(handle))
        target = _address_for(work, array)
        if is_on_host:
            if not (target and source.base is None and not source.dtype.hasobject):
                return False  # Memory that NumPy does not own may have to be kept for the copy.
            name, start = "cuMemcpyHtoD", source.__array_interface__["data"][0]
        else:
            name, start = "cuMemcpyDtoD", _address_for(work, source)
        if not (target and start):
            return False
        copy = getattr(self._driver.driver, f"{name}Async" if stream else name)
        self._arguments.before(work, handle)
        try:
            copy(target, start, array.alloc_size, *([handle] if stream else []))
        finally:
            self._arguments.after(work)
        return True


def _address_for(work: Work, array: Any) -> int:
    """Add the array's block to `work`. Returns 0 if it is in no block that we know."""
    data = array.gpu_data
    if not isinstance(data, Pointer):
        return 0
    pointer = data
    if pointer.within is None:
        return 0
    work.blocks.append(pointer.within)
    return pointer.ptr


def _is_dense(array: Any) -> bool:
    flags = array._dummy.flags
    return bool(flags["C_CONTIGUOUS"] or flags["F_CONTIGUOUS"])


def _has_only_ranges(key: Any) -> bool:
    for index in key if type(key) is tuple else (key,):
        if type(index) is not slice or index.step is not None:
            return False
    return True
