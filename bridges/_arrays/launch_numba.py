"""The short way for numba-cuda: we pack the values that it would pass, and call the driver."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from bridges._arrays.arguments import Arguments
from bridges._arrays.contexts import Contexts
from bridges._arrays.launch import Plan, ShortWay
from bridges._arrays.numba_arrays import Arrays
from bridges._arrays.parameters import SLOT_BYTES, Call, Reader
from bridges._cuda import api
from bridges._cuda.context import gpus

_values_of, _gpus = dict.values, gpus  # Compiled code reaches these without a look-up.


class NumbaPlan(Plan):
    def __init__(self, dispatcher: Any, kernel: Any, formats: str, device: int) -> None:
        self._kernel = kernel
        self._functions = kernel._codelibrary._cufunc_cache
        self._function = self._functions[device]
        # The driver would look this up in every launch. It lasts until the device is reset.
        self._gpu = gpus[device]
        self._handle = int(api.call("cuKernelGetFunction", int(self._function.handle)))
        self._count_of_overloads = len(dispatcher.overloads)
        self._can_compile = dispatcher._can_compile
        self._first_overload = next(iter(dispatcher.overloads.values()))
        self._pack_into = struct.Struct(formats).pack_into
        self._count = struct.calcsize(formats) // SLOT_BYTES
        self._checked: tuple[Any, ...] = None, None, None
        self._spare: list[tuple[Any, int]] = []  # Each launch under way needs a buffer of its own.

    def holds(self, dispatcher: Any, device: int) -> bool:
        """An overload may have been added, or all may have been compiled again."""
        overloads = dispatcher.overloads
        return (
            len(overloads) == self._count_of_overloads
            # The `values` of an OrderedDict would hash each signature, which takes microseconds.
            and next(iter(_values_of(overloads))) is self._first_overload
            and dispatcher._can_compile is self._can_compile
            and _gpus.get(device) is self._gpu
            and self._functions.get(device) is self._function
            and not self._kernel.extensions
        )

    def launch(self, config: Any, stream: int, call: Call, arguments: tuple[Any, ...]) -> bool:
        grid, block, shared = config.griddim, config.blockdim, config.sharedmem
        checked = self._checked  # Most kernels are launched again and again with the same sizes.
        if not (grid is checked[0] and block is checked[1] and shared is checked[2]):
            if not all([type(number) is int for number in (*grid, *block, shared)]):
                return False
            self._checked = grid, block, shared
        spare = self._spare.pop() if self._spare else self._new_buffer()
        self._pack_into(spare[0], 0, *call.values)
        (x, y, z), (width, height, depth), table = grid, block, spare[1]
        (status,) = api.quick.cuLaunchKernel(
            self._handle, x, y, z, width, height, depth, shared, stream, table, 0
        )
        self._spare.append(spare)
        return not status

    def _new_buffer(self) -> tuple[Any, int]:
        """A slot for each value and then a pointer to each, with the address of those pointers."""
        buffer = np.zeros(2 * self._count, np.uint64)
        start = buffer.ctypes.data
        buffer[self._count :] = range(start, start + self._count * SLOT_BYTES, SLOT_BYTES)
        return buffer.data, start + self._count * SLOT_BYTES if self._count else 0


class NumbaWay(ShortWay):
    def __init__(self, arrays: Arrays, contexts: Contexts, arguments: Arguments) -> None:
        module = arrays.numba.module("dispatcher")
        ShortWay.__init__(self, Reader(arrays, module._Kernel._prepare_args), contexts, arguments)
        self._dispatcher_class = module.CUDADispatcher
        self._choose = module._dispatcher.Dispatcher._cuda_call
        self._config_keyword = module._LAUNCH_CONFIG_KW

    def dispatcher_of(self, config: Any) -> Any:
        return None if config.pre_launch_callbacks else config.dispatcher

    def plan_for(self, config: Any, arguments: tuple[Any, ...], device: int) -> Plan | None:
        dispatcher = config.dispatcher
        is_plain = type(dispatcher) is self._dispatcher_class and not dispatcher.extensions
        if not is_plain or dispatcher._launch_config_sensitive:
            return None
        if dispatcher.specialized:
            kernel = next(iter(dispatcher.overloads.values()))
        else:
            kernel = self._choose(dispatcher, *arguments, **{self._config_keyword: config})
        if kernel.debug or kernel.cooperative or len(arguments) != len(kernel.argument_types):
            return None
        if self.twins is not None:
            kernel = self.twins.of(kernel, dispatcher)
        formats = self._reader.formats(arguments, kernel.argument_types, device)
        if formats is None or device not in kernel._codelibrary._cufunc_cache:
            return None
        return NumbaPlan(dispatcher, kernel, formats, device)
