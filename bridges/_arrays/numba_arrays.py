"""Making DeviceNDArrays without Numba's constructor.

The constructor spends about 10 us on what depends only on the layout, and keeps unbounded caches.
We work that out once for each layout, in a bounded cache, and copy it into each new array. As this
leans on private attributes, the result is compared with the constructor's once, at the start.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np

from bridges._arrays import layout
from bridges._arrays.numbas import NUMBA, NumbaPackage
from bridges._arrays.pointers import pointer_to
from bridges._arrays.view_class import read_only_type, view_class

_MOST_LAYOUTS = 4096
# Arrays of one template share their `_dummy`. Under this name it has their type for kernels.
_KNOWN_TYPE = "_bridges_known_type"
_new, _dtype = object.__new__, np.dtype


class Template:
    """What all arrays of one layout have in common."""

    __slots__ = ("attributes", "dtype", "is_forwards", "nbytes", "shape", "start", "strides")

    def __init__(self, checked: layout.Layout) -> None:
        self.shape, self.strides, self.dtype, self.start, self.nbytes = checked
        self.attributes: dict[str, Any] = {}
        # Numba's own class misreads strides of zero and below.
        self.is_forwards = not self.nbytes or min(self.strides, default=1) > 0


class Arrays:
    def __init__(self, numba: NumbaPackage) -> None:
        self.numba = numba
        self.array_class = numba.module("cudadrv.devicearray").DeviceNDArray
        self.view_class = view_class(numba, self)
        self.pointer_class = numba.pointer_class
        self.library = numba.name
        # This is for keys whose types are known to be right, and is quicker than `template`.
        self._seen: dict[tuple[Any, ...], Template] = {}
        # The lengths are separate arguments so that 2.0 does not find the entry for 2.
        self._cached = functools.lru_cache(_MOST_LAYOUTS, typed=True)(self._template)
        self.fast = True
        if not self._matches_constructor():
            self.fast = False
            self._cached.cache_clear()

    def template(self, dtype: Any, strides: Any, order: Any, *shape: Any) -> Template:
        found: Template = self._cached(dtype, strides, order, *shape)
        return found if _is_for(found, dtype) else self._template(dtype, strides, order, *shape)

    def view(self, template: Template, ptr: int, stream: Any, device: int, keeps: object) -> Any:
        """An array over memory on `device` that `keeps` keeps alive."""
        ptr = ptr if template.nbytes else 0
        pointer = pointer_to(self.pointer_class, ptr, template.nbytes, device, keeps)
        return self._make(self.view_class, template, pointer, stream)

    def build(self, template: Template, pointer: Any, stream: Any) -> Any:
        """An array of Numba's own class, unless that would misread the strides."""
        kind = self.array_class if template.is_forwards else self.view_class
        return self._make(kind, template, pointer, stream)

    def read_only(self, view: Any) -> Any:
        """Mark a new view as one that must not be written to."""
        view._is_read_only = True
        with contextlib.suppress(Exception):  # A dtype that no kernel takes fails later.
            view._numba_type_ = read_only_type(self.numba, view._numba_type_)
        return view

    def template_for_new(self, shape: Any, dtype: Any, strides: Any, order: Any) -> Template:
        """For the arguments of `device_array`, in any form that people give them."""
        try:
            if type(shape) is int and strides is None and order == "C":
                return self._one_dimensional(shape, dtype)
            if type(shape) is tuple:
                return self.template(dtype, strides, order, *shape)
        except TypeError:  # An argument is wrong, or cannot be a key as it is, such as a list.
            pass
        span = layout.checked(shape, dtype, strides, order)
        return self.template(span.dtype, span.strides, "C", *span.shape)

    def _one_dimensional(self, length: int, dtype: Any) -> Template:
        key = length, dtype
        template = self._seen.get(key)
        if template is None or not _is_for(template, dtype):
            template = self._remember(key, self.template(dtype, None, "C", length))
        return template

    def template_of(self, shape: Any, strides: Any, dtype: Any) -> Template:
        """For what an array says of itself."""
        key = shape, strides, dtype
        template = self._seen.get(key)
        if template is None or not _is_for(template, dtype):
            template = self._remember(key, self.template(dtype, strides, "C", *shape))
        return template

    def _remember(self, key: tuple[Any, ...], template: Template) -> Template:
        if len(self._seen) >= _MOST_LAYOUTS:
            self._seen.clear()
        self._seen[key] = template
        return template

    def _make(self, kind: Any, template: Template, pointer: Any, stream: Any) -> Any:
        if not self.fast:
            return kind(template.shape, template.strides, template.dtype, stream, pointer)
        attributes = template.attributes.copy()
        attributes["gpu_data"] = pointer
        if type(stream) is not int or stream:
            attributes["stream"] = stream
        array = _new(kind)
        array.__dict__ = attributes
        return array

    def _template(self, dtype: Any, strides: Any, order: Any, *shape: Any) -> Template:
        template = Template(layout.checked(shape, dtype, strides, order))
        if not self.fast:
            return template
        dummyarray = self.numba.module("cudadrv.dummyarray")
        axes = zip(template.shape, template.strides, strict=True)
        dims = [dummyarray.Dim(0, length * step, length, step, False) for length, step in axes]
        dummy = dummyarray.Array(dims, template.dtype.itemsize)
        sample = _new(self.array_class)
        vars(sample).update(
            ndim=len(dims),
            _dummy=dummy,
            shape=template.shape,
            strides=template.strides,
            dtype=template.dtype,
            size=dummy.size,
            alloc_size=template.nbytes,
            gpu_data=None,
            stream=0,
        )
        template.attributes = dict(vars(sample).items())  # Unshared keys are quicker to copy.
        if self.numba.name == NUMBA:  # In its successor the type depends on the address too.
            with contextlib.suppress(Exception):  # A dtype that no kernel takes fails later.
                known = sample._numba_type_, sample.dtype, sample.strides, sample.ndim
                setattr(dummy, _KNOWN_TYPE, known)
        return template

    def _matches_constructor(self) -> bool:
        try:
            template = self.template(np.float32, None, "F", 3, 5)
            ours = self.view(template, 1 << 20, 0, 0, None)
            theirs = self.array_class(ours.shape, ours.strides, ours.dtype, 0, ours.gpu_data)
            return _describe(ours) == _describe(theirs)
        except (AttributeError, TypeError):
            return False


def _is_for(template: Template, dtype: Any) -> bool:
    """Equal dtypes can still differ in their alignment, their unit of time or their metadata."""
    ours = template.dtype
    if ours is dtype or not isinstance(dtype, _dtype):
        return True
    return ours.str == dtype.str and ours.kind != "V" and not (ours.metadata or dtype.metadata)


@functools.cache
def arrays_of(numba: NumbaPackage) -> Arrays:
    return Arrays(numba)


def kernel_type(array: Any) -> Any:
    """`array._numba_type_`, which Numba works out slowly at the first use and then remembers.

    Until that use, a program may assign another dtype or layout to the array. So the template's
    type is given to the array only now, and only if what it depends on is unchanged.
    """
    attributes = array.__dict__
    numba_type = attributes.get("_numba_type_")
    if numba_type is not None:
        return numba_type
    known = getattr(array._dummy, _KNOWN_TYPE, None)
    if known is not None:
        numba_type, dtype, strides, ndim = known
        if array.dtype is dtype and array.strides is strides and array.ndim == ndim:
            attributes["_numba_type_"] = numba_type
    return array._numba_type_


def _describe(array: Any) -> dict[str, Any]:
    numba_type, dummy = array._numba_type_, array._dummy
    return {**vars(array), "_numba_type_": numba_type, "_dummy": (repr(dummy), dummy.flags)}
