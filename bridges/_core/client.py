"""What a pool may ask of a library that draws on it."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from bridges._reports.snapshot import NOT_IMPORTED, HeapStats, LibraryRecord
from bridges.errors import StateError

if TYPE_CHECKING:
    from bridges._core.lane import Lane
    from bridges._core.pool import Pool


class Client:
    """One imported library. `pool` is the one it is attached to, if any."""

    name = ""
    pool: Pool | None = None
    refusal = ""  # why it is not attached
    optional = False  # it is normal for it not to join, so that is an error only if it was named

    def join(self, pool: Pool, *, must: bool = False) -> None:
        """Attach to `pool`. A refusal is an error if it `must` join, and otherwise a warning."""
        try:
            self.pool = pool
            self.attach(pool)
            for lane in tuple(pool._lanes.values()):
                with lane.working():
                    self.serve(lane)
        except StateError as error:
            self.leave(str(error))
            if must:
                raise
            if not self.optional:
                warnings.warn(f"{self.name} is not on the shared pool: {error}", RuntimeWarning, 2)

    def leave(self, reason: str) -> None:
        if self.pool is not None:
            self.detach()
        self.pool, self.refusal = None, reason

    # What each library overrides.

    def attach(self, pool: Pool) -> None:
        """Point the library at `pool`, or raise StateError with a remedy and change nothing.

        May be called again with the same pool, to take back a setting that was replaced.
        """
        raise NotImplementedError

    def detach(self) -> None:
        """Put back the library's earlier setting, unless the user has made a newer one."""

    def status(self, pool: Pool, device: int) -> LibraryRecord:
        """How an attached library stands now."""
        raise NotImplementedError

    def would_lose(self, pool: Pool) -> bool:
        """Whether the user has given the library memory of its own that `pool` does not draw on."""
        return False

    def serve(self, lane: Lane) -> None:
        """The pool has opened a device, or changed what it draws on there."""

    def forget(self, device: int) -> None:
        """The device is about to be reset."""

    def empty_cache(self) -> None:
        """Give the current device whatever the library keeps idle outside the pool."""

    def heap_stats(self, device: int) -> HeapStats | None:
        return None


known: list[str] = []  # the libraries that get a client when they are imported
clients: dict[str, Client] = {}


def statuses(pool: Pool, device: int) -> dict[str, LibraryRecord]:
    records = {name: outside(NOT_IMPORTED) for name in known}
    for name, client in tuple(clients.items()):
        if client.pool is pool:
            records[name] = client.status(pool, device)
        elif client.pool is not None:
            records[name] = outside("it draws on another pool")
        else:
            records[name] = outside(client.refusal or "no pool is installed")
    return records


def may_replace_rmm(pool: Pool) -> bool:
    """Whether `pool` can stand in for RMM's allocators for CuPy and Numba, which cuDF sets."""
    return "rmm" not in clients or not clients["rmm"].would_lose(pool)


def outside(reason: str) -> LibraryRecord:
    return LibraryRecord(shared=False, stream_safe=False, recovers=False, reason=reason)


def through_us(pool: Pool) -> LibraryRecord:
    return LibraryRecord(True, pool._options.stream_safe, True, "allocates through bridges")
