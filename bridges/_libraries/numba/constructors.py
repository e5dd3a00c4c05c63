"""Faster forms of Numba's functions that make arrays. Each leaves any unusual call to Numba."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from bridges._arrays import owners, tensors
from bridges._arrays.contexts import Contexts
from bridges._arrays.numba_arrays import Arrays, Template
from bridges._arrays.pointers import Pointer, block_of, hand_out, pointer_to
from bridges._libraries.numba.manager import NumbaManager
from bridges._pool.uses import fix_last_owner

Function = Callable[..., Any]
_BAD_ARGUMENTS = TypeError, ValueError, LookupError  # Numba has errors of its own for these.


class Constructors:
    """Each public method takes a function of Numba's, and gives its replacement."""

    def __init__(self, arrays: Arrays, contexts: Contexts) -> None:
        self._arrays = arrays
        self._contexts = contexts
        self._driver = arrays.numba.driver
        # numba-cuda-mlir finds dtypes such as bfloat16 by asking the array's owner.
        self._resolve_dtype = getattr(
            arrays.numba.module("api"), "resolve_cuda_array_interface_dtype", None
        )

    def device_array(self, original: Function) -> Function:
        def device_array(
            shape: Any,
            dtype: Any = np.float64,
            strides: Any = None,
            order: Any = "C",
            stream: Any = 0,
        ) -> Any:
            array = self._new(shape, dtype, strides, order, stream)
            return original(shape, dtype, strides, order, stream) if array is None else array

        return functools.update_wrapper(device_array, original)

    def device_array_like(self, original: Function) -> Function:
        def device_array_like(ary: Any, stream: Any = 0) -> Any:
            array = None
            if ary.flags["C_CONTIGUOUS"]:
                array = self._new(ary.shape, ary.dtype, None, "C", stream)
            return original(ary, stream) if array is None else array

        return functools.update_wrapper(device_array_like, original)

    def to_device(self, original: Function) -> Function:
        def to_device(obj: Any, stream: Any = 0, copy: Any = True, to: Any = None) -> Any:
            array = None
            if to is None and type(obj) is np.ndarray and obj.flags.forc:
                array = self._new(obj.shape, obj.dtype, obj.strides, "C", stream)
            if array is None:
                return original(obj, stream, copy, to)
            if copy:
                self._driver.host_to_device(array, obj, array.alloc_size, stream=stream)
            return array

        return functools.update_wrapper(to_device, original)

    def from_cuda_array_interface(self, original: Function) -> Function:
        """`as_cuda_array` calls this, and so do `to_device` and ufuncs for a foreign array."""

        def from_cuda_array_interface(desc: Any, owner: Any = None, sync: Any = True) -> Any:
            array = None if owner is None else self._view(desc, owner, sync)
            return original(desc, owner, sync) if array is None else array

        return functools.update_wrapper(from_cuda_array_interface, original)

    def array_interface(self, original: Any) -> property:
        """CuPy and PyTorch read this property whenever they are given a Numba array."""

        def read(array: Any) -> Any:
            pointer = array.gpu_data
            is_plain = isinstance(pointer, Pointer) and type(array.stream) is int
            if not (is_plain and array.stream == 0 and array._dummy.flags["C_CONTIGUOUS"]):
                return original.fget(array)
            return {
                "shape": array.shape,
                "strides": None,
                "data": (hand_out(pointer), False),
                "typestr": array.dtype.str,
                "stream": None,
                "version": 3,
            }

        sample = self._arrays.view(self._arrays.template(np.int8, None, "C", 3), 64, 0, 0, None)
        if read(sample) != original.fget(sample):
            raise TypeError("its array interface has changed")
        return property(read)

    def _new(self, shape: Any, dtype: Any, strides: Any, order: Any, stream: Any) -> Any:
        if type(shape) not in (int, tuple) or type(order) is not str or order not in ("C", "F"):
            return None
        try:
            template = self._arrays.template_for_new(shape, dtype, strides, order)
        except _BAD_ARGUMENTS:
            return None
        if not (template.nbytes and template.is_forwards):
            return None
        manager = self._contexts.current()[0].memory_manager
        if not isinstance(manager, NumbaManager):
            return None
        return self._arrays.build(template, manager.memalloc(template.nbytes), stream)

    def _view(self, interface: Any, owner: Any, sync: Any) -> Any:
        template = self._template_for(interface, owner)
        if template is None:
            return None
        if tensors.is_tensor(owner):
            tensors.check(owner)
        context, device = self._contexts.current()
        ptr = interface["data"][0]
        start = ptr + template.start
        keeps = owners.root_of(owner, start, template.nbytes)
        # PyTorch is told of each kernel and copy that uses a view of its tensor. Keeping a tensor
        # past its end would disturb `reduce-overhead`, which counts those that are alive.
        if not (tensors.is_tensor(keeps) and tensors.loaded().owns(keeps.untyped_storage())):
            keeps = owners.keep_root(keeps, start, template.nbytes, owner, False)
        pointer: Any = pointer_to(self._arrays.pointer_class, ptr, template.nbytes, device, keeps)
        pointer._owner = owner
        fix_last_owner(block_of(keeps))
        stream = 0
        if (handle := interface.get("stream")) is not None:
            stream = context.create_external_stream(handle)
            if sync and self._driver.config.CUDA_ARRAY_INTERFACE_SYNC:
                stream.synchronize()
        return self._arrays.build(template, pointer, stream)

    def _template_for(self, interface: Any, owner: Any) -> Template | None:
        try:
            if interface["version"] >= 1 and interface.get("mask") is not None:
                return None
            dtype, strides = interface["typestr"], interface.get("strides")
            if self._resolve_dtype is not None:
                dtype = self._resolve_dtype(dtype, getattr(owner, "dtype", None))
            strides = tuple(strides) if strides else None
            template: Template = self._arrays.template(dtype, strides, "C", *interface["shape"])
            return template if template.nbytes and type(interface["data"][0]) is int else None
        except _BAD_ARGUMENTS:
            return None
