"""What stands in for Numba's launches and copies, so that their foreign arguments are kept."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from bridges._cuda.streams import handle_of
from bridges._interop import foreign, owners, tensors
from bridges._interop.arguments import Arguments
from bridges._interop.launch import ShortWay
from bridges._interop.numba_arrays import Arrays

Function = Callable[..., Any]
COPIES = ("host_to_device", "device_to_host", "device_to_device", "device_memset")


class Launches:
    def __init__(self, arrays: Arrays) -> None:
        self.arguments = Arguments(arrays.numba)
        self.short_way: ShortWay | None = None  # It is set only while `fast_launch` is on.
        self._arrays = arrays

    def for_numba(self, original: Function) -> Function:
        """Replaces `__call__` of what `kernel[grid, block]` gives in numba-cuda."""

        def launch(config: Any, *given: Any) -> Any:
            return self._launch(original, config, given)

        return functools.update_wrapper(launch, original)

    def for_mlir(self, original: Function) -> Function:
        """The same for numba-cuda-mlir, whose own launch is compiled already."""

        def launch(config: Any, *given: Any) -> Any:
            stream = handle_of(config._launch_stream or None)
            return self._leave_to_numba(original, config, given, stream)

        return functools.update_wrapper(launch, original)

    def for_copy(self, original: Function) -> Function:
        """Replaces one of `COPIES`. Their first two arguments are the ends of the copy."""

        def copy(*given: Any, **named: Any) -> Any:
            result = original(*given, **named)
            stream = given[3] if len(given) > 3 else named.get("stream")
            for end in given[:2]:
                if getattr(type(end), "__cuda_ndarray__", False):
                    self.arguments.keep_pointer(end.gpu_data, handle_of(stream or None))
            return result

        return functools.update_wrapper(copy, original)

    def _launch(self, original: Function, config: Any, given: tuple[Any, ...]) -> Any:
        # Asking the stream for its `handle` would run an import.
        short_way, stream = self.short_way, config.stream.__cuda_stream__()[1]
        call = None if short_way is None else short_way.launch(config, given, stream)
        if call is not None:
            if self.arguments.is_safe:
                for argument in call.foreign:
                    self.arguments.keep(argument, stream)
                if call.tensors:
                    self.arguments.keep_tensors(call.tensors, call.device, stream)
            return None
        readable = tuple([self._readable(argument, stream) for argument in given])
        result = self._leave_to_numba(original, config, readable, stream)
        if short_way is not None:
            short_way.learn(config, given)
        return result

    def _leave_to_numba(
        self, original: Function, config: Any, given: tuple[Any, ...], stream: int
    ) -> Any:
        arrays = self.arguments.each(given)
        # An extension may know how to pass what we cannot read.
        has_extensions = getattr(getattr(config, "dispatcher", None), "extensions", None)
        for array in arrays:
            if tensors.is_tensor(array) and not has_extensions:
                tensors.check(array)
        result = original(config, *given)
        for array in arrays:
            try:
                self.arguments.keep(array, stream)
            except Exception:
                if not has_extensions:
                    raise
        return result

    def _readable(self, argument: Any, stream: int) -> Any:
        """numba-cuda asks for a JAX array's memory in a way that JAX refuses, so it gets a view."""
        if not (foreign.is_jax_array(argument) and foreign.is_on_gpu(argument)):
            return argument
        it, arrays = foreign.describe(argument, stream), self._arrays
        template = arrays.template(it.dtype, it.strides, "C", *it.shape)
        keeper = owners.keep(argument, it.ptr, template.nbytes, it.capsule)
        return arrays.read_only(arrays.view(template, it.ptr, 0, keeper.device, keeper))
