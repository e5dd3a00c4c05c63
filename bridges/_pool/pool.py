"""The base class of pools."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from bridges._base.sizes import in_bytes, parse_size, total, whole
from bridges._cuda import api
from bridges._cuda.context import gpus
from bridges._cuda.streams import Stream, as_stream
from bridges._pool import figures, lifetime
from bridges._pool.allocate import allocate_exposed
from bridges._pool.block import Block
from bridges._pool.device import DevicePool
from bridges._pool.library import registry, statuses
from bridges._pool.options import SourceKind
from bridges._pool.source import Region, Source, Usage
from bridges._pool.state import PoolState
from bridges._reports.snapshot import HeapStats, Snapshot

Callback = TypeVar("Callback", bound=Callable[[int], object])

# While the process is paused, this has one for each device in use, and for None the current one's.
snapshots_at_pause: dict[int | None, Snapshot] = {}


class Pool:
    """GPU memory that several libraries can share.

    `allocations` maps the address of each live block to the block. This class does the counting,
    the holding and the recovery. For a pool of your own, override `_take` and `_give`, and `_trim`
    and `_usage` if you can. Each runs with the device's context current, in any thread.
    """

    def __init__(self) -> None:
        lifetime.register()
        self._state = PoolState(self._source_kind(), self)
        self.allocations: dict[int, Block] = self._state.allocations

    def allocate(self, nbytes: int, *, stream: Any = None) -> Block:
        """Take a block on the current device. It is live until its `release()`.

        The block is ready on every stream. With `stream_safe=False` it is ready, and is later
        freed, in the order of `stream` alone.
        """
        nbytes, stream = whole(nbytes, "nbytes"), as_stream(stream)
        return allocate_exposed(self._state.here(), nbytes, "user", stream)

    def trim(self, keep: int | float | str = 0) -> int | None:
        """Wait for held blocks, then give the card all that is idle, on every device in use.

        Up to `keep` idle bytes stay with the pool on each; give it as you would a limit. Returns
        the number of bytes given back, or None where the pool cannot tell.
        """
        size = parse_size(keep, "keep")
        return total(pool.trim(in_bytes(size, pool.card_bytes)) for pool in self._state.opened())

    def snapshot(self, device: int | None = None) -> Snapshot:
        """How the pool stands on `device`, by default the current one."""
        if (at_pause := snapshots_at_pause.get(getattr(device, "id", device))) is not None:
            return at_pause
        pool = self._state.on(api.checked_device(device))
        return figures.with_card(snapshot_of(pool), pool)

    def on_out_of_memory(self, callback: Callback) -> Callback:
        """Call `callback(nbytes)` before an allocation fails; it returns True to try again."""
        if not callable(callback):
            raise TypeError(f"the callback must be callable, not {callback!r}")
        if callback not in self._state.callbacks:
            self._state.callbacks.append(callback)
        return callback

    def remove_callback(self, callback: Callable[[int], object]) -> None:
        """Stop calling a callback that was given to `on_out_of_memory`."""
        if callback not in self._state.callbacks:
            raise ValueError(f"{callback!r} is not an out-of-memory callback of this pool")
        self._state.callbacks.remove(callback)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with {len(self.allocations):,} live blocks>"

    def _source_kind(self) -> SourceKind:
        """Our own pools override this. Users' pools override the four methods below."""
        name = type(self).__name__
        return SourceKind(name, functools.partial(_UsersSource, self, name))

    def _take(self, nbytes: int, device: int, stream: Stream) -> tuple[int, object]:
        """Return an address that is ready in `stream`'s order, and a handle for `_give`.

        Raise MemoryError when there is no room.
        """
        raise NotImplementedError(f"{type(self).__name__} must override _take")

    def _give(self, ptr: int, nbytes: int, handle: Any, device: int) -> None:
        """Take a block back. The handle is dropped afterwards, which for many pools is enough."""

    def _trim(self, device: int) -> None:
        """Give idle memory back to the card."""

    def _usage(self, device: int) -> tuple[int | None, int | None]:
        """Return `(reserved, used)` in bytes, with None for what is not known."""
        return None, None


class _UsersSource(Source):
    """The four methods of a user's subclass, as a source."""

    def __init__(self, pool: Pool, name: str, device: int) -> None:
        super().__init__(device, name)
        self._pool, self.is_shared = pool, False

    def take(self, nbytes: int, on_legacy: bool) -> Region:
        ptr, handle = self._pool._take(nbytes, self.device, gpus[self.device].stream)
        return Region(self, int(ptr), nbytes, handle)

    def give(self, region: Region, on_legacy: bool) -> None:
        self._pool._give(region.ptr, region.size, region.handle, self.device)

    def trim(self) -> None:
        self._pool._trim(self.device)

    def usage(self) -> Usage:
        reserved, used = self._pool._usage(self.device)
        return Usage(reserved, used)


def state_of(pool: Pool) -> PoolState:
    return pool._state


def snapshot_of(pool: DevicePool, *, blocks: bool = True) -> Snapshot:
    """The pool's figures, with what each library has to say."""
    now = figures.read(pool, blocks=blocks)
    with pool.working():
        heaps = [library.heap_stats(pool.device) for library in tuple(registry.values())]
    libraries = statuses(pool.state, pool.device)
    return dataclasses.replace(now, libraries=libraries, nrt=HeapStats.total(heaps))
