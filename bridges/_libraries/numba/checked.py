"""Numba's launches in the checking mode. Each is waited for, and then its faults are raised."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from bridges._arrays.arguments import Work
from bridges._arrays.numbas import NUMBA, NumbaPackage
from bridges._checking import faults, guards
from bridges._cuda import graphs
from bridges._cuda.context import gpus
from bridges._cuda.streams import meaning_of_zero
from bridges._libraries import patches
from bridges._libraries.numba.indexes import Twins


class CheckedLaunches:
    def __init__(self, numba: NumbaPackage) -> None:
        self._numba = numba
        self._twins: Twins | None = None
        self._thread = threading.local()  # Its `dispatcher` is the one that is launching.
        self._patch: patches.Patch | None = None
        if numba.name == NUMBA:  # numba-cuda-mlir's compiler has no checks that we could turn on.
            self._patch = patches.Patch(numba.module("dispatcher")._Kernel, "launch")

    def switch(self, is_on: bool) -> None:
        if (patch := self._patch) is None:
            return
        if is_on:
            patch.apply(lambda kernel, *args, **kw: patch.original(self._twin(kernel), *args, **kw))
        else:
            patch.undo()

    def forget(self) -> None:
        self._twins = None

    def raise_any(self) -> None:
        if self._twins is not None:
            self._twins.raise_any()

    def launch(
        self, work: Work, stream: int, original: Callable[..., Any], config: Any, *given: Any
    ) -> Any:
        """The blocks of `work` are known by now."""
        dispatcher = getattr(config, "dispatcher", None) or config._dispatcher
        gpu, stream = gpus[work.device], stream or meaning_of_zero()
        with gpu.working():
            if self._twins is None and self._patch is not None:
                self._twins = Twins(self._numba)
            is_captured = graphs.is_capturing(stream)
        if not is_captured:
            _read_guards(work, stream, "")  # What is there already is not this kernel's fault.
        try:
            self._thread.dispatcher = dispatcher
            result = original(config, *given)
        except IndexError:  # A kernel with `debug=True` raises one itself, which says less.
            self.raise_any()
            raise
        finally:
            self._thread.dispatcher = None
        if not is_captured:
            _read_guards(work, stream, dispatcher.py_func.__name__)
            self.raise_any()
            faults.raise_any()
        return result

    def _twin(self, kernel: Any) -> Any:
        """A kernel that is compiled for one shape of launch cannot be compiled again here."""
        dispatcher, twins = getattr(self._thread, "dispatcher", None), self._twins
        if dispatcher is None or twins is None or kernel.launch_config_sensitive:
            return kernel
        return twins.of(kernel, dispatcher)


def _read_guards(work: Work, stream: int, culprit: str) -> None:
    with gpus[work.device].working():
        gpus[work.device].synchronize(stream)
    guards.read_arguments(work.blocks, culprit)
