"""The class of a Numba array that is a view of another library's array.

Numba's own class was written for arrays that it allocates. On the strides that other libraries
make, and on some of its own slices, its methods silently give other values than NumPy's would.
This subclass works those layouts out itself, and has a flag for memory that must not be written.
"""

from __future__ import annotations

import math
import operator
from typing import Any

from bridges._arrays import layout
from bridges._arrays.numbas import NUMBA, NumbaPackage
from bridges._arrays.pointers import address_of


def view_class(numba: NumbaPackage, arrays: Any) -> Any:
    """Each Numba needs a subclass of its own. `arrays` is the `Arrays` that makes its instances."""
    devicearray: Any = numba.module("cudadrv.devicearray")
    reshaped = numba.module("cudadrv.dummyarray").attempt_nocopy_reshape
    get_context = numba.module("cudadrv.devices").get_context

    def like(array: Any, offset: int, shape: Any, strides: Any, stream: Any = 0) -> Any:
        """A view of the same memory as `array`, which may be of either class."""
        template = arrays.template(array.dtype, strides, "C", *shape)
        ptr = address_of(array) + offset
        pointer = array.gpu_data
        keeps = getattr(pointer, "keeps", None) if type(array) is DeviceNDArray else None
        device = pointer.context.device.id
        keeps = pointer if keeps is None else keeps  # A tensor has no truth value.
        view = arrays.view(template, ptr, stream or array.stream, device, keeps)
        return arrays.read_only(view) if getattr(array, "_is_read_only", False) else view

    def adopt(parent: Any, array: Any) -> Any:
        """Give our class to an array that one of Numba's own methods has made from `parent`."""
        view = like(array, 0, array.shape, array.strides)
        return arrays.read_only(view) if parent._is_read_only else view

    def addresses(array: Any) -> range:
        span = layout.cached(array.shape, array.dtype, array.strides)
        start = address_of(array) + span.start
        return range(start, start + span.nbytes)

    def assign(target: Any, source: Any, stream: Any) -> None:
        ours, theirs = addresses(target), addresses(source)
        if ours.start < theirs.stop and theirs.start < ours.stop:
            source = source.__deepcopy__({}, stream)  # The kernel's threads would race otherwise.
        devicearray._assign_kernel(target.ndim).forall(target.size, stream=stream)(target, source)

    class ReadOnlyRecord(devicearray.DeviceRecord):
        """An element of a read-only array of records. Its fields are read-only too."""

        _is_read_only = True

        @property
        def _numba_type_(self) -> Any:
            return read_only_type(numba, super()._numba_type_)

        @property
        def __cuda_array_interface__(self) -> dict[str, Any]:
            return _with_flag(super().__cuda_array_interface__, self)

        def _do_getitem(self, key: Any, stream: Any = 0) -> Any:
            field = super()._do_getitem(key, stream)
            if isinstance(field, devicearray.DeviceRecord):
                return ReadOnlyRecord(field.dtype, field.stream, field.gpu_data)
            if isinstance(field, devicearray.DeviceNDArray):
                return adopt(self, field)
            return field

        def _do_setitem(self, key: Any, value: Any, stream: Any = 0) -> None:
            _refuse_if_read_only(self)

        def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
            _refuse_if_read_only(self)

    class DeviceNDArray(devicearray.DeviceNDArray):
        _is_read_only = False

        @property
        def __cuda_array_interface__(self) -> dict[str, Any]:
            interface = _with_flag(super().__cuda_array_interface__, self)
            interface["strides"] = None if self.is_c_contiguous() else self.strides
            return interface

        def _do_getitem(self, key: Any, stream: Any = 0) -> Any:
            part = like(self, *layout.part(self.shape, self.strides, key), stream)
            if part.ndim:
                return part
            if self.dtype.names is not None:
                record_class = ReadOnlyRecord if self._is_read_only else devicearray.DeviceRecord
                return record_class(self.dtype, part.stream, part.gpu_data)
            return part.copy_to_host()[()]

        def _do_setitem(self, key: Any, value: Any, stream: Any = 0) -> None:
            _refuse_if_read_only(self)
            given = stream or self.stream
            stream = given or get_context().get_default_stream()
            target = like(self, *layout.part(self.shape, self.strides, key))
            source = devicearray.auto_device(value, stream=stream, user_explicit=True)[0]
            more = target.ndim - source.ndim
            pairs = zip(reversed(source.shape), reversed(target.shape), strict=False)
            if more < 0 or any(theirs not in (1, ours) for theirs, ours in pairs):
                raise ValueError(f"cannot assign shape {source.shape} to shape {target.shape}")
            shape, strides = (1,) * more + source.shape, (0,) * more + source.strides
            assign(target, like(source, 0, shape, strides), stream)
            if not given:
                stream.synchronize()

        def reshape(self, *shape: Any, order: str = "C") -> Any:
            shape = layout.as_tuple(shape[0]) if len(shape) == 1 else shape
            lengths = [operator.index(length) for length in shape]
            if order not in ("C", "F", "A"):
                raise ValueError(f'order must be "C", "F" or "A", not {order!r}')
            known = math.prod(length for length in lengths if length >= 0)
            if known and sum(length < 0 for length in lengths) == 1:
                lengths = [self.size // known if length < 0 else length for length in lengths]
            if math.prod(lengths) != self.size or min(lengths, default=0) < 0:
                raise ValueError(f"an array of shape {self.shape} cannot take the shape {shape}")
            if order == "A":
                order = "F" if self.is_f_contiguous() and not self.is_c_contiguous() else "C"
            steps = [self.dtype.itemsize] * len(lengths)
            old, new = (self.ndim, self.shape, self.strides), (len(lengths), lengths, steps)
            if self.size > 1 and not reshaped(*old, *new, self.dtype.itemsize, order == "F"):
                raise NotImplementedError("with these strides, that shape would need a copy")
            return like(self, 0, lengths, tuple(steps))

        def ravel(self, order: str = "C", stream: Any = 0) -> Any:
            flat = self.reshape(self.size, order=order)
            return like(flat, 0, flat.shape, flat.strides, stream)

        def squeeze(self, axis: Any = None, stream: Any = 0) -> Any:
            axes = [index for index, length in enumerate(self.shape) if length == 1]
            if axis is not None:
                axes = [range(self.ndim)[each] for each in layout.as_tuple(axis)]
            if any(self.shape[index] != 1 for index in axes):
                raise ValueError(f"axis {axis} of shape {self.shape} does not have length 1")
            key = tuple(0 if index in axes else slice(None) for index in range(self.ndim))
            return like(self, *layout.part(self.shape, self.strides, key), stream)

        def view(self, dtype: Any) -> Any:
            if not self.ndim:  # Numba's own method fails without an axis.
                return self.reshape(1).view(dtype).reshape(())
            return adopt(self, super().view(dtype))

        def split(self, section: int, stream: Any = 0) -> Any:
            return (adopt(self, part) for part in super().split(section, stream))

        def copy_to_host(self, ary: Any = None, stream: Any = 0) -> Any:
            """Numba refuses reversed axes, and overwrites what lies between `ary`'s elements."""
            turn = tuple([slice(None, None, -1 if step < 0 else 1) for step in self.strides])
            is_reversed = min(self.strides, default=0) < 0
            if not is_reversed and (ary is None or self.alloc_size <= self.nbytes):
                return super().copy_to_host(ary, stream)
            if ary is not None and (ary.dtype, ary.squeeze().shape) != (
                self.dtype,
                self.squeeze().shape,
            ):
                devicearray.check_array_compatibility(self, ary)  # This raises Numba's error.
            values = self[turn].copy_to_host(None, stream)[turn]
            if ary is None:
                return values
            if stream or self.stream:
                (stream or self.stream).synchronize()
            ary[...] = values.reshape(ary.shape)
            return ary

        def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
            _refuse_if_read_only(self)
            super().copy_to_device(ary, stream)

        def __deepcopy__(self, memo: dict[int, Any], stream: Any = 0) -> Any:
            """The copy has the same strides, in memory of its own."""
            source, context, stream = addresses(self), get_context(), stream or self.stream
            pointer = context.memalloc(len(source) or 1)
            template = arrays.template(self.dtype, self.strides, "C", *self.shape)
            if source:
                lowest = like(self, template.start, (1,), (self.dtype.itemsize,))
                numba.driver.device_to_device(pointer, lowest, len(source), stream=stream)
            ptr = pointer.device_pointer_value - template.start
            return arrays.view(template, ptr, stream, context.device.id, pointer)

    return DeviceNDArray


def _with_flag(interface: dict[str, Any], view: Any) -> dict[str, Any]:
    """Numba's array interface always says that the memory may be written."""
    return interface | {"data": (interface["data"][0], view._is_read_only)}


def _refuse_if_read_only(view: Any) -> None:
    if view._is_read_only:
        raise ValueError("this is a view of a read-only array. Write to a copy of it.")


def read_only_type(numba: NumbaPackage, writable: Any) -> Any:
    if numba.name != NUMBA:  # Its successor takes read-only arrays by itself, and checks nothing.
        return writable
    from bridges._arrays import read_only

    return read_only.type_for(writable)
