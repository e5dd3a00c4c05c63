"""The short way for numba-cuda-mlir: we call its compiled launcher, past the Python before that.

The launcher packs the values and has the loaded kernel. It finds that kernel by a token, which
stands for the types of the arguments.
"""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from bridges._arrays.arguments import Arguments
from bridges._arrays.contexts import Contexts
from bridges._arrays.launch import Plan, ShortWay
from bridges._arrays.numba_arrays import Arrays
from bridges._arrays.parameters import Call, Reader
from bridges._pool.uses import mark_in_call

_CONVERTED = {np.float64: float, np.bool_: bool}  # The library does this before its launcher.


class MlirPlan(Plan):
    def __init__(self, dispatcher: Any, token: int, needs_converting: bool) -> None:
        self._launcher_of_all = dispatcher._c
        self._choices = len(dispatcher.overloads), dispatcher._can_compile
        self._token, self._needs_converting = token, needs_converting

    def holds(self, dispatcher: Any, device: int) -> bool:
        """A recompilation gives the dispatcher another `_c`, and other tokens."""
        choices = len(dispatcher.overloads), dispatcher._can_compile
        return dispatcher._c is self._launcher_of_all and choices == self._choices

    def launch(self, config: Any, stream: int, call: Call, arguments: tuple[Any, ...]) -> bool:
        if self._needs_converting:
            arguments = _converted(arguments)
        try:
            mark_in_call(call.blocks, True)
            config._launcher(*arguments, _dispatch_token=self._token)
        finally:
            mark_in_call(call.blocks, False)
        return True


class MlirWay(ShortWay):
    def __init__(self, arrays: Arrays, contexts: Contexts, arguments: Arguments) -> None:
        ShortWay.__init__(self, Reader(arrays, None), contexts, arguments)
        module = importlib.import_module("numba_cuda_mlir.descriptor")
        self._typeof, self._planners = module.typeof, module._planner_registry
        self._settings = module.cuda_config

    def dispatcher_of(self, config: Any) -> Any:
        dispatcher = config._dispatcher
        if (
            dispatcher is None
            or config._extensions
            or config._kernel_dispatcher is not dispatcher._c
        ):
            return None
        # Each of these has the library prepare every launch.
        if dispatcher._requires_launch_config or dispatcher._literal_arg_positions:
            return None
        return None if self._planners._planners else dispatcher

    def plan_for(self, config: Any, arguments: tuple[Any, ...], device: int) -> Plan | None:
        dispatcher, passed = config._dispatcher, _converted(arguments)
        if dispatcher.targetoptions.get("debug") or config._dispatch_token_for is None:
            return None  # The launcher of a debug kernel raises after the kernel has run.
        coerced, kinds = config._coerce_to_overload(passed, [self._typeof(it) for it in passed])
        if list(map(id, coerced)) != list(map(id, passed)):
            return None
        needs_converting = any([type(argument) in _CONVERTED for argument in arguments])
        return MlirPlan(dispatcher, config._dispatch_token_for(kinds), needs_converting)

    def _wait_for_producers(self, call: Call, stream: int) -> None:
        if not self._settings.CUDA_ARRAY_INTERFACE_SYNC:  # The user has turned those waits off.
            call.has_cupys, call.producers = False, None
        ShortWay._wait_for_producers(self, call, stream)


def _converted(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([_CONVERTED[type(it)](it) if type(it) in _CONVERTED else it for it in arguments])
