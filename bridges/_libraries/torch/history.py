"""Following PyTorch's tensors for `track()`.

PyTorch calls no hook when it allocates, but it can keep a history. We turn that on while anyone is
listening, and read it from time to time. Its peak and its other statistics are never reset, and a
history that the user has turned on is only read.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from bridges._base import sites
from bridges._checking.guards import all_guards
from bridges._cuda import api
from bridges._libraries import patches
from bridges._libraries.torch import source
from bridges._libraries.torch.lazy_imports import LazyImports
from bridges._pool import bounds

_SECONDS_TO_THE_FIRST, _SECONDS_BETWEEN_READINGS = 0.005, 0.25
_MOST_ENTRIES = 1_000_000


class Tensor(NamedTuple):
    """One allocation of PyTorch's. One that is older than the history has no line."""

    ptr: int
    nbytes: int
    line: str | None


Change = tuple[float, Tensor, bool]  # A moment by `perf_counter`, and whether the tensor is new.


class Listener(Protocol):
    def begin_tensors(self, live: list[Tensor]) -> None:
        """From now on, `merge_tensors` is called at intervals."""

    def merge_tensors(self, changes: list[Change], until: float) -> None:
        """These are the next changes, in their order. None from before `until` is missing."""

    def native_bytes(self) -> int:
        """What libraries have taken from the source without us. This waits for the pool's lock."""

    def note_native(self, nbytes: int, since: float) -> None:
        """That much was there both before and after the reading that began at `since`."""


_lock = threading.RLock()  # This guards the two below, and the history's own fields.
_listeners: list[Listener] = []
_history: _History | None = None  # This is set once PyTorch has started CUDA.


class _History:
    def __init__(self, torch: Any) -> None:
        self._memory, self._compiled = torch.cuda.memory, torch._C
        self._lazy_imports = LazyImports(torch)
        self.live: dict[int, Tensor] = {}
        self.is_users = False
        self.is_switching = False  # We are calling PyTorch's switch ourselves.
        self.stop = threading.Event()
        self._ours: set[int] = set()  # Our own blocks are in its history too.
        # For each device: the time of the last entry that was read, and how many had that time.
        self._last: dict[int, tuple[int, int]] = {}

    def start(self) -> None:
        self._lazy_imports.hold_back()
        source.marking.add(self)
        self.take_over()
        self.read()
        self.live = {ptr: tensor._replace(line=None) for ptr, tensor in self.live.items()}
        self.stop = stop = threading.Event()
        name = "bridges: tracking tensors"
        threading.Thread(target=_read_at_intervals, args=[stop], name=name, daemon=True).start()

    def end(self) -> None:
        self.stop.set()
        self.hand_over()
        self._lazy_imports.allow()
        source.marking.discard(self)
        self.live, self._ours = {}, set()

    def take_over(self) -> None:
        self.is_users = self._compiled._cuda_isHistoryEnabled()
        if not self.is_users:
            self._switch("all")

    def hand_over(self) -> None:
        if not self.is_users:
            self._switch(None)

    def read(self) -> list[Change]:
        snapshot = self._memory._snapshot()
        if not self.is_users:
            self._switch("all")
        now = time.perf_counter()
        offset = now - time.time()
        changes: list[Change] = []
        touched = set()
        for device, entries in enumerate(snapshot["device_traces"]):
            for entry in self._unread(device, entries):
                if entry["action"] in ("alloc", "free_requested"):
                    touched.add(entry["addr"])
                    self._apply(entry, entry["time_us"] / 1e6 + offset, changes)
        changes.sort(key=operator.itemgetter(0))
        return changes + list(self._catch_up(snapshot["segments"], touched, now))

    def _switch(self, enabled: str | None) -> None:
        """This also empties the history."""
        self.is_switching = True
        try:
            self._memory._record_memory_history(
                enabled, "alloc", "python", _MOST_ENTRIES, clear_history=True
            )
        finally:
            self.is_switching = False

    def _unread(self, device: int, entries: list[Any]) -> list[Any]:
        """A history of the user's is not emptied, so it has what we have read already."""
        if not (self.is_users and entries):
            return entries
        last_time, count = self._last.get(device, (0, 0))
        times = [entry["time_us"] for entry in entries]
        self._last[device] = times[-1], times.count(times[-1])
        older = sum(each < last_time for each in times)
        return entries[older + min(count, times.count(last_time)) :]

    def _apply(self, entry: dict[str, Any], at: float, changes: list[Change]) -> None:
        ptr = entry["addr"]
        self._ours.discard(ptr)
        if earlier := self.live.pop(ptr, None):
            changes.append((at, earlier, False))
        if entry["action"] == "alloc" and entry["user_metadata"] == source.MARK:
            self._ours.add(ptr)
        elif entry["action"] == "alloc":
            self.live[ptr] = tensor = Tensor(ptr, entry["size"], _line(entry.get("frames", ())))
            changes.append((at, tensor, True))

    def _catch_up(self, slabs: list[Any], touched: set[int], now: float) -> Iterator[Change]:
        """Make up for what the history lacks, such as tensors from before it began."""
        blocks = (block for slab in slabs for block in slab["blocks"])
        present = {b["address"]: b for b in blocks if b["state"] == "active_allocated"}
        self._ours &= present.keys() | touched
        for ptr in self.live.keys() - present.keys() - touched:
            yield now, self.live.pop(ptr), False
        for ptr in present.keys() - self.live.keys() - self._ours - touched:
            if not (bounds.is_ours(ptr) or any([ptr in each.starts for each in all_guards])):
                line = _line(present[ptr].get("frames", ()))
                self.live[ptr] = tensor = Tensor(ptr, present[ptr]["requested_size"], line)
                yield now, tensor, True
            else:
                self._ours.add(ptr)


def watch(torch: Any) -> None:
    """PyTorch has been imported. Each name that is looked up here must exist."""
    for name in ("_cuda_isHistoryEnabled", "_cuda_setMemoryMetadata"):
        getattr(torch._C, name)
    LazyImports(torch)
    for name in ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy"):
        patches.wrap(torch._C, name, _let_the_user_switch)
    torch.cuda._lazy_call(functools.partial(_on_start, torch))
    os.register_at_fork(after_in_child=_forget)


def listen(listener: Listener) -> None:
    with _lock:
        _read_tensors()
        if _history is not None:
            if not _listeners:
                _history.start()
            listener.begin_tensors([each._replace(line=None) for each in _history.live.values()])
        _listeners.append(listener)


def stop_listening(listener: Listener) -> None:
    with _lock:
        if listener in _listeners:
            _listeners.remove(listener)
            if _history is not None and not _listeners:
                _history.end()


def read() -> None:
    """Bring every listener up to date. Nobody may wait for the pool's lock while holding ours."""
    if _history is not None and not api.is_paused:
        since = time.perf_counter()
        before = {listener: listener.native_bytes() for listener in tuple(_listeners)}
        _read_tensors()
        for listener, nbytes in before.items():
            listener.note_native(min(nbytes, listener.native_bytes()), since)


def _read_tensors() -> None:
    with _lock:
        if _history is not None and _listeners and not api.is_paused:
            until = time.perf_counter()
            changes = _history.read()
            for listener in _listeners:
                listener.merge_tensors(changes, until)


def _on_start(torch: Any) -> None:
    """An error here would stop PyTorch from starting."""
    global _history
    with _lock, contextlib.suppress(Exception):
        history = _History(torch)
        if _listeners:
            history.start()
            for listener in _listeners:
                listener.begin_tensors([])
        _history = history


def _forget() -> None:
    global _history, _lock
    _lock = threading.RLock()
    _history = None


def _read_at_intervals(stop: threading.Event) -> None:
    """The first readings come sooner, since a worker may be killed after one short task.

    This is no `Ticker`: a reading may take long, and must hold up neither a pause nor the exit.
    """
    seconds = _SECONDS_TO_THE_FIRST
    while not stop.wait(seconds):
        began = time.perf_counter()
        with contextlib.suppress(Exception):  # The reading at the end reports a lasting fault.
            read()
        # A history of the user's takes ever longer to read, so it is read ever less often.
        is_users = _history is not None and _history.is_users
        seconds = min(2 * seconds, _SECONDS_BETWEEN_READINGS)
        seconds = max(seconds, 10 * (time.perf_counter() - began) * is_users)


def _let_the_user_switch(original: Callable[..., Any], *args: Any) -> Any:
    with _lock:
        if _history is None or _history.is_switching or not _listeners:
            return original(*args)
        _read_tensors()
        _history.hand_over()
        try:
            return original(*args)
        finally:
            _history.take_over()


def _line(frames: Any) -> str:
    for frame in frames:
        if line := _users_line(frame["filename"], frame["line"]):
            return line
    return sites.NO_LINE


@functools.lru_cache(4096)
def _users_line(filename: str, number: int) -> str:
    """A history of the user's may also have frames of C++."""
    is_users = sites.is_users_file(filename) and filename.endswith((".py", ">"))
    return sites.describe(filename, number) if is_users else ""
