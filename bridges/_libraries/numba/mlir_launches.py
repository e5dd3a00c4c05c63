"""What stands in for numba-cuda-mlir's launch, which picks its stream and waits in its own way."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from bridges._arrays import foreign, tensors
from bridges._arrays.ordering import order
from bridges._cuda import api
from bridges._cuda.streams import LEGACY, handle_of
from bridges._libraries.numba.launches import Launches

Function = Callable[..., Any]
_CONFIGS, _MOST_CONFIGS = "_bridges_configs", 128
_modules: Any = sys.modules  # Compiled code reaches this without looking a name up.
_thread = threading.local()  # Its `stream` is that of the launch which the library is making.


class MlirLaunches(Launches):
    def for_launch(self, original: Function) -> Function:
        def launch(config: Any, *given: Any) -> Any:
            return self._launch_mlirs(original, config, given)

        return functools.update_wrapper(launch, original)

    def for_brackets(self, original: Function) -> Function:
        """Replaces `kernel[grid, block]`, which is slow, and refuses numba-cuda's streams."""

        def configure(dispatcher: Any, key: Any) -> Any:
            return self._configure(original, dispatcher, key)

        return functools.update_wrapper(configure, original)

    def for_wait(self, original: Function) -> Function:
        """Replaces the library's wait on the host for an argument's stream by one on the GPU."""

        numba = self._arrays.numba
        own_class = numba.module("cudadrv.devicearray").DeviceNDArrayBase

        def wait(argument: Any) -> None:
            stream = getattr(_thread, "stream", None)
            is_numbas = hasattr(argument, "__cuda_ndarray__") and not isinstance(
                argument, own_class
            )
            if stream is None or not numba.driver.config.CUDA_ARRAY_INTERFACE_SYNC:
                original(argument)
            elif foreign.is_cupy_array(argument) or (is_numbas and argument.stream):
                order(foreign.describe(argument, None).stream or 0, stream, api.current_device())
            elif not is_numbas:
                original(argument)

        return functools.update_wrapper(wait, original)

    def _launch_mlirs(self, original: Function, config: Any, given: tuple[Any, ...]) -> Any:
        named = config._launch_stream
        stream = (_current_for(given) if named is None else handle_of(named)) or LEGACY
        if self._try_short_way(config, given, stream):
            return None
        work = self._work_for(config._extensions, given)
        if any(map(tensors.is_tensor, work.others)):  # A tensor's interface names no stream.
            order(tensors.loaded().current_stream(work.device), stream, work.device)
        before = getattr(_thread, "stream", None)
        try:
            _thread.stream = stream
            return self._launch_by_numba(work, stream, original, config, given, given)
        finally:
            _thread.stream = before

    def _configure(self, original: Function, dispatcher: Any, key: Any) -> Any:
        configs = vars(dispatcher).setdefault(_CONFIGS, {})
        try:
            config = configs.get(key)
        except TypeError:  # A grid may be a list.
            return original(dispatcher, self._with_own_stream(key))
        if (
            config is None
            or config._kernel_dispatcher is not dispatcher._c
            or dispatcher.extensions
        ):
            config = original(dispatcher, self._with_own_stream(key))
            if len(configs) >= _MOST_CONFIGS:
                configs.clear()
            if not config._extensions:
                configs[key] = config
        return config

    def _with_own_stream(self, key: Any) -> Any:
        stream = key[2] if type(key) is tuple and len(key) > 2 else None
        if not type(stream).__module__.startswith("numba.cuda"):
            return key
        return (*key[:2], self._arrays.numba.stream(stream), *key[3:])


def _current_for(arguments: Any) -> int:
    """With no stream named, it takes PyTorch's current one if it gets a tensor, or else CuPy's."""
    cupy, has_cupys = _modules.get("cupy"), False
    cupys_class = getattr(cupy, "ndarray", ())
    for argument in _flat(arguments):
        if isinstance(argument, cupys_class):
            has_cupys = True
        elif isinstance(argument, getattr(_modules.get("torch"), "Tensor", ())):
            return tensors.loaded().current_stream(api.current_device())  # type: ignore[no-any-return]
    return int(cupy.cuda.get_current_stream().ptr) if has_cupys else LEGACY


def _flat(arguments: Any) -> list[Any]:
    found = []
    for argument in arguments:
        if isinstance(argument, (tuple, list)):
            found += _flat(argument)
        else:
            found.append(argument)
    return found
