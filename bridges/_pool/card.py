"""Dividing a card's used bytes into named parts, with none counted twice.

Memory is counted by *store*: a CuPy memory pool, PyTorch's allocator, the driver's pool and so on.
Several of our pools and several libraries may draw on one store. Of what is used there, our regions
come off first, then what each library claims. Whatever lies in no store is told apart by process.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import time
from collections import Counter
from collections.abc import Iterator

from bridges._base.packages import outsiders
from bridges._cuda import processes
from bridges._cuda.context import gpus
from bridges._cuda.memory import StreamOrderedPool
from bridges._pool.device import DevicePool, device_pools
from bridges._pool.library import Claim, registry
from bridges._reports.card import ARRAYS, CACHE, HELD, IDLE, LIVE, NEIGHBOUR, PROCESS, UNKNOWN, Part

_SECONDS_BETWEEN_LISTS = 1.0
_IDLE_IN_POOL = "idle in the pool"


@dataclasses.dataclass
class _Store:
    reserved: int = 0
    used: int = 0
    ours: int = 0  # The size of our regions.
    our_idle: int = 0  # How much of what is idle counts as the pool's.
    native_name: str = "other code, in the driver's pool"
    idle_name: str = "idle in the driver's pool"
    claims: list[Claim] = dataclasses.field(default_factory=list)


# For each device: when the processes were listed, what was then in no store, and its parts.
_listed: dict[int, tuple[float, int, list[Part]]] = {}


def parts(pool: DevicePool, used_bytes: int) -> tuple[Part, ...]:
    """They add up to `used_bytes`. A part that cannot be read falls to the remainder."""
    with pool.working():
        stores: dict[object, _Store] = {}
        found = [*_of_our_blocks(pool, stores), *_of_stores(pool.device, stores)]
        with contextlib.suppress(Exception):
            gpu = gpus[pool.device]
            found.append(Part("memory of CUDA graphs", gpu.graph_bytes(), PROCESS))
            found.append(Part("heap for allocation in kernels", gpu.heap_bytes(), PROCESS))
    # Managed memory need not be on the card at all, and other threads may be at work.
    found = _within(found, used_bytes)
    known = sum(part.nbytes for part in found)
    return _merged(found + _of_processes(pool.device, known, used_bytes - known))


def _of_our_blocks(pool: DevicePool, stores: dict[object, _Store]) -> Iterator[Part]:
    """Earlier pools count too. This also enters the stores that they all draw on."""
    for each in {pool, *(p for p in device_pools if p.on_card and p.device == pool.device)}:
        yield from each.locked(_of_one_pool, each, stores)


def _of_one_pool(pool: DevicePool, stores: dict[object, _Store]) -> list[Part]:
    live: Counter[str] = Counter()
    for block in pool.blocks():
        live[block.library] += block.nbytes
    held = sum(region.nbytes for region in pool.held.regions())
    for source in pool.supply.sources():
        usage, store = source.usage(), stores.setdefault(source.store(), _Store())
        store.ours += source.taken_bytes
        store.used = max(store.used, usage.used or 0)
        store.reserved = max(store.reserved, usage.reserved or 0)
        store.our_idle = max(store.our_idle, (usage.reserved or 0) - (usage.used or 0))
        store.idle_name = _IDLE_IN_POOL
        store.native_name = f"allocated natively from the {source.name} pool"
    rounding = pool.supply.taken_bytes() - live.total() - held
    found = [Part(f"live: {library}", nbytes, LIVE) for library, nbytes in live.items()]
    return [*found, Part("held", held, HELD), Part(_IDLE_IN_POOL, max(0, rounding), IDLE)]


def _of_stores(device: int, stores: dict[object, _Store]) -> Iterator[Part]:
    with contextlib.suppress(Exception):
        drivers = StreamOrderedPool(device, default=True)
        store = stores.setdefault(int(drivers.handle), _Store())
        store.reserved = drivers.read("RESERVED_MEM_CURRENT")
        store.used = drivers.read("USED_MEM_CURRENT")
    for library in tuple(registry.values()):
        with contextlib.suppress(Exception):
            for claim in library.claims(device):
                store = stores.setdefault(claim.store, _Store())
                store.claims.append(claim)
                if claim.reserved is not None:
                    store.reserved, store.used = claim.reserved, claim.used
                    store.idle_name = claim.idle_name
    for store in stores.values():
        yield from _of_one_store(store)


def _of_one_store(store: _Store) -> Iterator[Part]:
    left = max(0, store.used - store.ours)
    for claim in sorted(store.claims, key=lambda claim: claim.used):  # The vaguest comes last.
        nbytes = min(left, claim.used)
        left -= nbytes
        yield Part(claim.name, nbytes, claim.kind)
    yield Part(store.native_name, left, ARRAYS)
    idle = max(0, store.reserved - max(store.used, store.ours))
    yield Part(_IDLE_IN_POOL, min(idle, store.our_idle), IDLE)
    kind = IDLE if store.idle_name == _IDLE_IN_POOL else CACHE
    yield Part(store.idle_name, max(0, idle - store.our_idle), kind)


def _of_processes(device: int, known: int, left: int) -> list[Part]:
    """Listing takes a millisecond, so a recent list serves while nothing unexplained has moved."""
    when, left_then, found = _listed.get(device, (0.0, -1, []))
    if left != left_then or time.monotonic() - when > _SECONDS_BETWEEN_LISTS:
        listed = []
        with contextlib.suppress(Exception):
            listed = processes.on(device)
        found = _named(listed, known, left)
        _listed[device] = time.monotonic(), left, found
    return found


def _named(listed: list[processes.Process], known: int, left: int) -> list[Part]:
    own = next((each for each in listed if each.pid == os.getpid()), None)
    if own is None:
        # In a container the ids may be the host's. Then we cannot tell which of them we are.
        return [Part("this process's context and code, and other processes", left, UNKNOWN)]
    rest = max(0, own.nbytes - known)
    known_users = ", ".join(["context", "code", *outsiders()])
    found = [Part(f"rest of this process: {known_users} and unknown", rest, PROCESS)]
    for each in listed:
        if each is not own:
            name = f"process {each.pid}" + f" ({each.program})" * bool(each.program)
            found.append(Part(name, each.nbytes, NEIGHBOUR))
    found = _within(found, left)
    left -= sum(part.nbytes for part in found)
    return [*found, Part("the driver, and processes that we cannot see", left, UNKNOWN)]


def _within(found: list[Part], most: int) -> list[Part]:
    """Cut the last parts short, so that all together are no more than `most`."""
    fitted = []
    for part in found:
        fitted.append(part if part.nbytes <= most else dataclasses.replace(part, nbytes=most))
        most -= fitted[-1].nbytes
    return fitted


def _merged(found: list[Part]) -> tuple[Part, ...]:
    nbytes: Counter[tuple[str, str]] = Counter()
    for part in found:
        nbytes[part.name, part._kind] += part.nbytes
    return tuple(Part(name, size, kind) for (name, kind), size in nbytes.most_common() if size)
