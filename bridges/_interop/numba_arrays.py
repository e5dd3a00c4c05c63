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

from bridges._clients.numba.packages import NUMBA, NumbaPackage
from bridges._clients.numba.pointers import Pointer, pointer_to
from bridges._interop import layout
from bridges._policy.client import clients

_MOST_LAYOUTS = 4096
_LAUNCH_VIEW = "_strided_memory_view_shim"
_new = object.__new__


class Template:
    """What all arrays of one layout have in common."""

    __slots__ = (
        "array_class",
        "attributes",
        "dtype",
        "launch_layout",
        "nbytes",
        "shape",
        "size",
        "start",
        "strides",
    )

    def __init__(self, checked: layout.Layout) -> None:
        self.shape, self.strides, self.dtype, self.start, self.nbytes = checked
        self.attributes: dict[str, Any] = {}
        self.array_class: Any = None
        self.launch_layout: Any = None
        self.size = 0


class Arrays:
    def __init__(self, numba: NumbaPackage) -> None:
        self.numba = numba
        self._devicearray: Any = numba.module("cudadrv.devicearray")
        self.array_class = self._devicearray.DeviceNDArray
        self._odd_class = _for_odd_strides(self.array_class)
        self.pointer_class = numba.pointer_class
        self.library = numba.name
        self._view_class: Any = None
        # This is for keys whose types are known to be right, and is quicker than `template`.
        self.seen: dict[tuple[Any, ...], Template] = {}
        # The lengths are separate arguments so that 2.0 does not find the entry for 2.
        self.template = functools.lru_cache(_MOST_LAYOUTS, typed=True)(self._template)
        self.fast = True
        if not self._matches_constructor():
            if client := clients.get(numba.name):
                client.features_off["faster new arrays"] = "its arrays have other private parts"
            self.fast = False
            self.template.cache_clear()

    def view(self, template: Template, ptr: int, stream: Any, device: int, keeps: object) -> Any:
        """An array over memory on `device` that `keeps` keeps alive."""
        ptr = ptr if template.nbytes else 0
        pointer = pointer_to(self.pointer_class, ptr, template.nbytes, device, keeps)
        return self.build(template, pointer, stream)

    def build(self, template: Template, pointer: Pointer, stream: Any) -> Any:
        if not self.fast:
            return self._construct(template, pointer, stream)
        view = self._view_class()
        view.ptr = pointer.ptr
        view.shape = template.shape
        view.dtype = template.dtype
        view.size = template.size
        view._layout = template.launch_layout
        attributes = template.attributes.copy()
        attributes["gpu_data"] = pointer
        attributes[_LAUNCH_VIEW] = view
        if stream:
            attributes["stream"] = stream
        array = _new(template.array_class)
        array.__dict__ = attributes
        return array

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
        template = self.seen.get(key)
        if template is None:
            template = self._remember(key, self.template(dtype, None, "C", length))
        return template

    def first_seen(self, shape: Any, strides: Any, dtype: Any) -> Template:
        return self._remember((shape, strides, dtype), self.template(dtype, strides, "C", *shape))

    def _remember(self, key: tuple[Any, ...], template: Template) -> Template:
        if len(self.seen) >= _MOST_LAYOUTS:
            self.seen.clear()
        self.seen[key] = template
        return template

    def _construct(self, template: Template, pointer: Any, stream: Any) -> Any:
        return template.array_class(
            template.shape, template.strides, template.dtype, stream, pointer
        )

    def _template(self, dtype: Any, strides: Any, order: Any, *shape: Any) -> Template:
        template = Template(layout.checked(shape, dtype, strides, order))
        forwards = not template.nbytes or all(step > 0 for step in template.strides)
        template.array_class = self.array_class if forwards else self._odd_class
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
        template.size, template.launch_layout = dummy.size, getattr(sample, _LAUNCH_VIEW)._layout
        if self.numba.name == NUMBA:  # In its successor the type depends on the address too.
            with contextlib.suppress(Exception):  # A dtype that no kernel takes fails later.
                sample._numba_type_  # noqa: B018
        template.attributes = dict(vars(sample).items())  # Unshared keys are quicker to copy.
        return template

    def _matches_constructor(self) -> bool:
        try:
            view_class = self._devicearray._StridedMemoryViewShim
            namespace = {"__slots__": (), "__init__": object.__init__}
            self._view_class = type(view_class.__name__, (view_class,), namespace)
            template = self.template(np.float32, None, "F", 3, 5)
            ours = self.view(template, 1 << 20, 0, 0, None)
            theirs = self._construct(template, ours.gpu_data, 0)
            return _describe(ours) == _describe(theirs)
        except (AttributeError, TypeError):
            return False


def _for_odd_strides(base: Any) -> Any:
    """Numba's own class silently misreads strides of zero and below, which CuPy's views have."""

    class DeviceNDArray(base):
        @property
        def __cuda_array_interface__(self) -> dict[str, Any]:
            return {**super().__cuda_array_interface__, "strides": self.strides}

        def _do_getitem(self, *args: Any, **kwargs: Any) -> Any:
            self._refuse_reversed()
            return super()._do_getitem(*args, **kwargs)

        def _do_setitem(self, *args: Any, **kwargs: Any) -> Any:
            self._refuse_reversed()
            return super()._do_setitem(*args, **kwargs)

        def _refuse_reversed(self) -> None:
            if min(self.strides, default=0) < 0:
                raise NotImplementedError(
                    "Numba indexes a reversed view only inside kernels: slice before to_numba()"
                )

    return DeviceNDArray


def _describe(array: Any) -> dict[str, Any]:
    view, numba_type = getattr(array, _LAUNCH_VIEW), array._numba_type_
    return {
        **vars(array),
        "_numba_type_": numba_type,
        "_dummy": (repr(array._dummy), array._dummy.flags),
        _LAUNCH_VIEW: [_slots(view), _slots(view._layout)],
    }


def _slots(thing: Any) -> dict[str, Any]:
    names = (name for base in type(thing).__mro__ for name in vars(base).get("__slots__", ()))
    return {name: getattr(thing, name) for name in names if name != "_layout"}
