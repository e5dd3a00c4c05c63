"""The base class of pools."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from bridges._core import lifetime, log
from bridges._core.block import Block
from bridges._core.driver import api
from bridges._core.lane import Lane, Usage
from bridges._core.options import Options
from bridges._core.streams import Stream, as_stream
from bridges._reports.snapshot import Snapshot
from bridges._sizes import total, whole

Callback = TypeVar("Callback", bound=Callable[[int], object])


class _Lanes(dict[int, Lane]):
    """Opens a device when it is first used, so that no other gets a context."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._lock = threading.RLock()

    def __missing__(self, device: int) -> Lane:
        with self._lock:
            if device not in self:
                self[device] = Lane(self._pool, device)
                self[device].announce()
        return self[device]


class Pool:
    """A source of GPU memory that several libraries can share.

    `allocations` maps the address of each live block to the block. This class does the counting,
    holding and recovery. A subclass overrides `_take` and `_give`, and the other hooks as it can;
    the hooks are provisional. Each runs with the device's context current, in any thread.
    """

    _name = ""  # in reports; by default the class's name
    _granularity = 1  # what `_usage` rounds each block up to
    _holds = True  # by default, freed blocks wait up to the hold limit
    _merges = True  # it splits slabs and joins free neighbours
    _apart_below = 0  # smaller blocks are never cut from the slabs of larger ones
    _stream_ordered = True  # `_take` may leave its stream waiting for earlier users of the block
    _survives_reset = False  # its memory outlives a reset of the device
    _on_card = True

    def __init__(self) -> None:
        self.allocations: dict[int, Block] = {}
        self._options = Options()
        self._lanes = _Lanes(self)
        self._callbacks: list[Callable[[int], object]] = []
        self._name = self._name or type(self).__name__
        log.follow_level()
        lifetime.register()

    def allocate(self, nbytes: int, *, stream: Any = None) -> Block:
        """Take a block on the current device. It is live until its `release()`.

        The block is ready on every stream. With `stream_safe=False` it is ready, and is later
        freed, in the order of `stream` alone.
        """
        nbytes = whole(nbytes, "nbytes")
        return self._lanes[api.current_device()].take(nbytes, "user", as_stream(stream))

    def trim(self) -> int | None:
        """Wait for held blocks, then give the card all that is idle, on every device in use.

        Returns the number of bytes given back, or None where the pool cannot tell.
        """
        return total(lane.trim() for lane in tuple(self._lanes.values()))

    def snapshot(self, device: int | None = None) -> Snapshot:
        """How the pool stands on `device`, by default the current one."""
        return self._lanes[api.checked_device(device)].snapshot()

    def on_out_of_memory(self, callback: Callback) -> Callback:
        """Call `callback(nbytes)` before an allocation fails; it returns True to try again."""
        if not callable(callback):
            raise TypeError(f"the callback must be callable, not {callback!r}")
        if callback not in self._callbacks:
            self._callbacks.append(callback)
        return callback

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with {len(self.allocations):,} live blocks>"

    def _configure(self, options: Options) -> None:
        self._options = options
        for lane in tuple(self._lanes.values()):
            lane.configure()

    # The hooks.

    def _take(self, nbytes: int, device: int, stream: Stream) -> tuple[int, object]:
        """Return an address that is ready in `stream`'s order, and a handle for `_give`.

        Raise MemoryError when there is no room.
        """
        raise NotImplementedError(f"{type(self).__name__} must override _take")

    def _give(self, ptr: int, nbytes: int, handle: Any, device: int) -> None:
        """Take a block back. The handle is dropped afterwards, which for many pools is enough."""

    def _trim(self, device: int) -> None:
        """Give idle memory back to the card."""

    def _usage(self, device: int) -> Usage:
        """Return `(reserved, used)` in bytes, with None for what is not known."""
        return Usage()

    def _restart_peak(self, device: int) -> None:
        """Bring the high mark that `_usage` may give as a third figure down to what is used now."""

    def _open(self, device: int) -> None:
        """Prepare a device for its first use."""

    def _set_limit(self, device: int, nbytes: int | None) -> None:
        """Pass the limit on, where the pool underneath can keep to it better than we can."""

    def _lose(self, device: int) -> None:
        """The device is about to be reset. `_open` comes again before any further use."""

    def _draws_on(self, source: object) -> bool:
        """Whether `source`, a CuPy pool or an RMM resource, is where the memory comes from."""
        return False

    def _rmm_resource(self, device: int) -> Any:
        """A resource through which RMM reaches the same memory without calling Python."""
        return None
