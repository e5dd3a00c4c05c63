"""The short way to launch a numba-cuda kernel.

The first launch with each kind of arguments is Numba's own, so Numba compiles, warns and raises as
ever. We then note which kernel it chose. Later launches pack the same values into one buffer and
call the driver. Whatever is unusual, or fails, is left to Numba.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from bridges._arrays import tensors
from bridges._arrays.arguments import Arguments
from bridges._arrays.contexts import Contexts
from bridges._arrays.numba_arrays import Arrays
from bridges._arrays.ordering import order
from bridges._arrays.parameters import Call, Reader
from bridges._cuda import api

VERSIONS = ("0.30.",)  # Those of numba-cuda whose launch this was compared with.
_PLANS = "_bridges_plans"  # The attribute of a dispatcher under which its plans are kept.
_SLOT_BYTES = 8
_values_of = dict.values


class Plan:
    """How to launch one compiled kernel on one device."""

    def __init__(self, dispatcher: Any, kernel: Any, formats: str, device: int) -> None:
        self._kernel = kernel
        self._functions = kernel._codelibrary._cufunc_cache
        self._function = self._functions[device]
        self._handle = api.cu.CUfunction(int(self._function.handle))
        self._choices = self._choices_of(dispatcher)
        slots = [letter + "x" * (_SLOT_BYTES - struct.calcsize("=" + letter)) for letter in formats]
        self._pack_into = struct.Struct("=" + "".join(slots)).pack_into
        self._count = len(formats)
        self._checked: tuple[Any, ...] = None, None, None
        self._spare: list[tuple[Any, int]] = []  # Each launch under way needs a buffer of its own.

    def holds(self, dispatcher: Any, device: int) -> bool:
        """Whether Numba would still choose this kernel, and do nothing but launch it."""
        return (
            self._choices == self._choices_of(dispatcher)
            and self._functions.get(device) is self._function
            and not self._kernel.extensions
        )

    def launch(self, config: Any, stream: int, values: list[Any]) -> bool:
        grid, block, shared = config.griddim, config.blockdim, config.sharedmem
        checked = self._checked  # Most kernels are launched again and again with the same sizes.
        if not (grid is checked[0] and block is checked[1] and shared is checked[2]):
            if not all([type(number) is int for number in (*grid, *block, shared)]):
                return False
            self._checked = grid, block, shared
        spare = self._spare.pop() if self._spare else self._new_buffer()
        self._pack_into(spare[0], 0, *values)
        (x, y, z), (width, height, depth), table = grid, block, spare[1]
        (status,) = api.cu.cuLaunchKernel(
            self._handle, x, y, z, width, height, depth, shared, stream, table, 0
        )
        self._spare.append(spare)
        return not status

    def _choices_of(self, dispatcher: Any) -> tuple[Any, ...]:
        """This changes when an overload is added, or all are compiled again."""
        overloads = dispatcher.overloads
        # The `values` of an OrderedDict would hash each signature, which takes microseconds.
        return len(overloads), next(iter(_values_of(overloads))), dispatcher._can_compile

    def _new_buffer(self) -> tuple[Any, int]:
        """A slot for each value and then a pointer to each, with the address of those pointers."""
        buffer = np.zeros(2 * self._count, np.uint64)
        start = buffer.ctypes.data
        buffer[self._count :] = range(start, start + self._count * _SLOT_BYTES, _SLOT_BYTES)
        return buffer.data, start + self._count * _SLOT_BYTES if self._count else 0


class ShortWay:
    def __init__(self, arrays: Arrays, contexts: Contexts, arguments: Arguments) -> None:
        module = arrays.numba.module("dispatcher")
        self._dispatcher_class = module.CUDADispatcher
        self._choose = module._dispatcher.Dispatcher._cuda_call
        self._config_keyword = module._LAUNCH_CONFIG_KW
        self._contexts = contexts
        self._arguments = arguments
        self._reader = Reader(arrays)

    def launch(self, config: Any, arguments: tuple[Any, ...], stream: int) -> Call | None:
        """Return the call for `Arguments.after`; or None, with nothing launched, if Numba must."""
        try:
            dispatcher = config.dispatcher
            plans = getattr(dispatcher, _PLANS, None)
            if plans is None or config.pre_launch_callbacks:
                return None
            call = self._reader.read(arguments, self._contexts.current()[1])
            if call is None:
                return None
            plan = plans.get(tuple(call.key))
            if plan is None or not plan.holds(dispatcher, call.device):
                return None
            self._wait_for_producers(call, stream)
            self._arguments.before(call, stream)
            return call if plan.launch(config, stream, call.values) else None
        except Exception:  # Numba will raise its own error for the same cause, or else cope.
            return None

    def learn(self, config: Any, arguments: tuple[Any, ...]) -> None:
        """Numba has just made this launch. Make a plan for the next, if it is a plain one."""
        dispatcher = config.dispatcher
        if type(dispatcher) is not self._dispatcher_class or dispatcher._launch_config_sensitive:
            return
        if config.pre_launch_callbacks or dispatcher.extensions:
            return
        try:
            call = self._reader.read(arguments, self._contexts.current()[1])
        except Exception:  # Only Numba can read one of them.
            return
        if call is None:
            return
        if dispatcher.specialized:
            kernel = next(iter(dispatcher.overloads.values()))
        else:
            kernel = self._choose(dispatcher, *arguments, **{self._config_keyword: config})
        if kernel.debug or kernel.cooperative or len(arguments) != len(kernel.argument_types):
            return
        formats = self._reader.formats(arguments, kernel.argument_types, call.device)
        if formats is not None and call.device in kernel._codelibrary._cufunc_cache:
            plans = vars(dispatcher).setdefault(_PLANS, {})
            plans[tuple(call.key)] = Plan(dispatcher, kernel, formats, call.device)

    def _wait_for_producers(self, call: Call, stream: int) -> None:
        """DLPack, by which Numba reads these arrays, has the launch wait for these streams."""
        if call.has_cupys:
            producer = self._reader.cupy_stream(call.device).ptr
            if producer != stream:
                order(producer, stream, call.device)
        if call.tensors:
            producer = tensors.loaded().current_stream(call.device)
            if producer != stream:
                order(producer, stream, call.device)
