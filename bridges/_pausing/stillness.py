"""Keeping the libraries from calling CUDA while the process is paused, and noticing if one does."""

from __future__ import annotations

import atexit
import ctypes
import gc
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

from bridges._arrays import numbas
from bridges._base import host
from bridges._base.leak import leak
from bridges._inspect.search.frames import frame_locals
from bridges._libraries import patches
from bridges._pausing.trap import Trap

DRIVERS_FILES: tuple[str, ...] = "libcuda.so", "libnvidia-ml.so"
_SECONDS_BETWEEN_LOOKS = 0.25
_MAY_FREE = frozenset(
    "bridges cuda cudf cuml cupy cupy_backends cupyx jax jaxlib numba numba_cuda_mlir pylibcudf "
    "rmm torch warp".split()
)


class Stillness:
    """From now until `end`. `resume` is called with the reason when the program needs the GPU."""

    def __init__(self, resume: Callable[[str], object]) -> None:
        self._resume = resume
        self._ended = threading.Event()
        self._kept = _objects_of_libraries()
        self._patches = [
            patches.wrap(numba.module("cudadrv.devices")._Runtime, name, self._before_numba)
            for numba in numbas.imported()
            for name in ("ensure_context", "get_or_create_context")
        ]
        # Those that wait there before the pause are waiting for something else.
        self._idle = _threads_in_the_driver() - {each.native_id for each in threading.enumerate()}
        self._trap = Trap()
        self.watcher = threading.Thread(target=self._watch, name="bridges: paused", daemon=True)
        atexit.register(self._at_exit)

    def end(self) -> list[object]:
        """The frees that were put off happen when the caller drops the result."""
        self._ended.set()
        self._trap.remove()
        if not self.watcher.is_alive():
            atexit.unregister(self._at_exit)
        for patch in self._patches:
            patch.undo()
        kept, self._kept = self._kept, []
        return kept

    def _before_numba(self, original: Callable[..., Any], *args: Any) -> Any:
        self._resume("Numba needs the GPU")
        return original(*args)

    def _watch(self) -> None:
        """Other libraries call the driver without us, and it then makes that thread wait."""
        waiting: set[int] = set()
        while not self._ended.wait(_SECONDS_BETWEEN_LOOKS):
            before, waiting = waiting, _threads_in_the_driver() - self._idle
            if (before & waiting or self._trap.has_caught) and not self._ended.is_set():
                try:
                    self._resume("a library is waiting for the GPU")
                except RuntimeError as error:
                    print(f"bridges: {error}", file=sys.stderr)
                    return
        atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        """There may be no room to come back, so we leave without the libraries' clean-ups."""
        if self._ended.is_set():  # The watcher may have resumed, and still be freeing.
            self.watcher.join()
            return
        leak(self._kept)
        for finalizer, entry in list(vars(weakref.finalize)["_registry"].items()):
            if _package_of(entry.func) in _MAY_FREE:
                finalizer.detach()
        # C runs these in reverse order and before all earlier ones. The second is given the status.
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


def _threads_in_the_driver() -> set[int]:
    """Libraries also call it from threads that Python does not know."""
    code = [mapping for mapping in host.mappings() if mapping.is_code]
    ours = {thread.native_id for thread in threading.enumerate() if is_ours(thread)}
    # The driver's own threads have such names.
    threads = {number for number, name in host.threads().items() if not name.startswith("cuda")}
    return {each for each in threads - ours if host.waits_in(each, code).startswith(DRIVERS_FILES)}


def is_ours(thread: threading.Thread) -> bool:
    return thread.name.startswith("bridges")


def _objects_of_libraries() -> list[object]:
    """Many of these call CUDA as they die, so none may die."""
    found = gc.get_objects()
    found += gc.get_referents(*found)  # The collector lists only what can be in a cycle.
    for innermost in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(innermost):
            found += frame_locals(frame).values()
    kinds = {id(type(thing)): type(thing) for thing in found}
    theirs = {key for key, kind in kinds.items() if _MAY_FREE & {*map(_package_of, kind.__mro__)}}
    return [thing for thing in found if id(type(thing)) in theirs]


def _package_of(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]
