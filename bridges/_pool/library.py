"""The registry of the imported libraries, and all that a pool may ask of one."""

from __future__ import annotations

import dataclasses
import threading
import warnings
from typing import Any, NamedTuple, TypeAlias

from bridges._base.packages import LIBRARIES, OUTSIDERS, outsiders
from bridges._reports.card import ARRAYS
from bridges._reports.snapshot import NOT_IMPORTED, HeapStats, LibraryRecord
from bridges.errors import StateError

# The classes with these names ask the registry, so they cannot be imported here.
PoolState: TypeAlias = Any
DevicePool: TypeAlias = Any
Budget: TypeAlias = Any
SourceKind: TypeAlias = Any


class Claim(NamedTuple):
    """What a library says of one store of memory. Our own regions there may count in `used`."""

    store: object
    name: str
    used: int
    reserved: int | None = None  # This is given by the library that owns the store.
    idle_name: str = ""
    kind: str = ARRAYS


class Library:
    """One imported library. `pool` is the one that it is attached to, if any."""

    optional = False  # If so, it is normal for it not to join, and an error only if it was named.

    def __init__(self, name: str) -> None:
        self.name = name
        self.pool: PoolState | None = None
        self.is_native = False  # It allocates from the pool's source by itself, and counts there.
        self.refusal = ""  # Why it is not attached.
        # The features that this version of the library does not allow, with what did not fit.
        self.features_off: dict[str, str] = {}

    def join(self, pool: PoolState, *, must: bool = False) -> None:
        """Attach to `pool`. A refusal is an error if it `must` join, and otherwise a warning."""
        try:
            self.pool = pool
            self.attach(pool)
            if self.serve not in pool.listeners:
                pool.listeners.append(self.serve)
            for device_pool in pool.opened():
                with device_pool.working():
                    self.serve(device_pool)
        except StateError as error:
            self.leave(str(error))
            if must:
                raise
            if not self.optional:
                warnings.warn(f"{self.name} is not on the shared pool: {error}", RuntimeWarning, 2)

    def leave(self, reason: str) -> None:
        if self.pool is not None:
            if self.serve in self.pool.listeners:
                self.pool.listeners.remove(self.serve)
            self.detach()
        self.pool, self.refusal = None, reason

    # Each library overrides what it needs of the rest.

    def attach(self, pool: PoolState) -> None:
        """Point the library at `pool`, or raise StateError with a remedy and change nothing.

        This may be called again with the same pool, to take back a setting that was replaced.
        """
        raise NotImplementedError

    def detach(self) -> None:
        """Put back the library's earlier setting, unless the user has made a newer one."""

    def follow(self, pool: PoolState | None) -> None:
        """The installed pool or its options have changed. A library outside it hears this too."""

    def status(self, pool: PoolState, device: int) -> LibraryRecord:
        """How an attached library stands now."""
        raise NotImplementedError

    def would_lose(self, pool: PoolState) -> bool:
        """Whether the user has given the library memory of its own that `pool` does not draw on."""
        return False

    def offer(self, pool: PoolState) -> SourceKind | None:
        """A source that suits a pool chosen by "auto" better than its own."""
        return None

    def serve(self, pool: DevicePool) -> None:
        """The pool has opened a device, or has changed its source or its limit there."""

    def forget(self, device: int) -> None:
        """The device is about to be reset."""

    def empty_cache(self, device: int) -> int:
        """Give `device`, which is current, what the library keeps idle outside the pool.

        Returns the bytes that the card got, as far as they are known.
        """
        return 0

    def idle_bytes(self, device: int) -> int:
        """How much of that is worth giving back before the pool grows."""
        return 0

    def reserved(self, device: int) -> dict[object, int]:
        """What it has taken from the card by itself, by store. This must take no lock of ours."""
        return {}

    def keep_within(self, budget: Budget) -> None:
        """Take no more from now on than the others leave of the process's limit."""

    def streams(self, device: int) -> list[tuple[int, object]]:
        """The handle and the owner of each stream that it has made. This may take milliseconds."""
        return []

    def may_wait_for_peers(self) -> bool:
        """Whether a kernel that we cannot see may be waiting for another process."""
        return False

    def claims(self, device: int) -> list[Claim]:
        """What the library has on `device`, which is current. Asking must not start the library."""
        return []

    def live_arrays(self) -> list[Any]:
        """All its arrays, if it can list them. Some may be kept where no search can reach."""
        return []

    def raise_faults(self) -> None:
        """Raise what the checking mode has found in its kernels. The GPU has been waited for."""

    def heap_stats(self, device: int) -> HeapStats | None:
        return None


# This is held while a pool is installed or uninstalled, and while a library joins or leaves one.
switching = threading.RLock()
registry: dict[str, Library] = {}


def idle_in_libraries(device: int) -> int:
    return sum([library.idle_bytes(device) for library in tuple(registry.values())])


def give_back_idle_in_libraries(device: int) -> None:
    for library in tuple(registry.values()):
        if library.idle_bytes(device):
            library.empty_cache(device)


def statuses(pool: PoolState, device: int) -> dict[str, LibraryRecord]:
    records = {name: outside(NOT_IMPORTED) for name in LIBRARIES}
    for name, library in tuple(registry.items()):
        if library.pool is None:
            record = outside(library.refusal or "no pool is installed")
        elif library.pool is pool:
            record = library.status(library.pool, device)
        else:
            record = outside("it draws on another pool")
        records[name] = _with_features_off(record, library)
    for name in outsiders():
        way = OUTSIDERS[name].way_to_share
        records[name] = outside(f"by default it allocates by itself. To share the pool, {way}")
    return records


def _with_features_off(record: LibraryRecord, library: Library) -> LibraryRecord:
    if not library.features_off:
        return record
    off = ", ".join(f"{feature} ({why})" for feature, why in library.features_off.items())
    reason = f"{record.reason}; off with this version of {library.name}: {off}"
    return dataclasses.replace(record, reason=reason, _has_features_off=True)


def outside(reason: str) -> LibraryRecord:
    return LibraryRecord(shared=False, stream_safe=False, recovers=False, reason=reason)


def through_us(pool: PoolState) -> LibraryRecord:
    return LibraryRecord(True, pool.options.stream_safe, True, "allocates through bridges")
