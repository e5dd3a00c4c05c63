"""What happens between the pool saying no and the user seeing an error."""

from __future__ import annotations

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

from bridges._core import captures, loans
from bridges._core.client import clients
from bridges._reports.snapshot import Snapshot, grouped
from bridges._sizes import MIB, pretty
from bridges.errors import OutOfMemoryError, out_of_memory

if TYPE_CHECKING:
    from bridges._core.lane import Lane

Result = TypeVar("Result")

# A callback that keeps asking for another try while nothing gets freed is given up on.
_MOST_FRUITLESS_CALLS = 16
_MOST_ROUNDS = 8
_thread = threading.local()

lanes: weakref.WeakSet[Lane] = weakref.WeakSet()  # of every pool, installed or not
graph_trimmers: dict[int, Callable[[], int]] = {}  # of the devices with a GraphPool


def insist(lane: Lane, nbytes: int, library: str, attempt: Callable[[], Result]) -> Result:
    """Return `attempt()`, making room and trying again for as long as that can help."""
    if not _could_fit(lane, nbytes):
        raise _error(lane, nbytes, library, hopeless=True)
    try:
        return attempt()
    except MemoryError:
        pass
    with lane.working():
        if nbytes > (lane.usage().limit or nbytes):  # one that the user set on the pool underneath
            raise _error(lane, nbytes, library, hopeless=True)
    for _ in _remedies(lane, nbytes):
        with contextlib.suppress(MemoryError):
            return attempt()
    lane.trim()  # a failed attempt can leave the whole card reserved
    raise _error(lane, nbytes, library, hopeless=False)


def _could_fit(lane: Lane, nbytes: int) -> bool:
    if lane.limit is not None and nbytes > lane.limit:
        return False
    return nbytes <= lane.card_bytes or lane.is_host_visible()


def _remedies(lane: Lane, nbytes: int) -> Iterator[None]:
    """Yields after each, cheapest first."""
    drain_all(lane.device)
    yield
    gc.collect()
    drain_all(lane.device)
    yield
    _free_the_card(lane)
    yield
    if not getattr(_thread, "in_callback", False):  # spilling may itself need memory
        for callback in lane.pool._callbacks[:]:
            fruitless = 0
            while fruitless < _MOST_FRUITLESS_CALLS:
                before = lane.available_bytes()
                again = _call(callback, nbytes)
                if not again and lane.available_bytes() <= before:
                    break
                drain_all(lane.device)
                yield
                _free_the_card(lane)
                yield
                if not again:  # it made room without saying so, but not enough
                    break
                fruitless = 0 if lane.available_bytes() > before else fruitless + 1
    # Other threads may have taken the room that we made, and freed it again since.
    for _ in range(_MOST_ROUNDS):
        if not lane.holding.chunks() or captures.paused():
            break
        lane.trim()
        yield


def drain_all(device: int) -> None:
    loans.drain()  # first, since dropping an owner can free a block of ours
    for lane in list(lanes):
        if lane.device == device:
            lane.holding.drain()


def _call(callback: Callable[[int], object], nbytes: int) -> bool:
    try:
        _thread.in_callback = True
        return bool(callback(nbytes))
    finally:
        _thread.in_callback = False


def _free_the_card(lane: Lane) -> None:
    """Empty the libraries' own caches, and trim every pool of ours on the lane's device."""
    if not captures.paused():
        with lane.working():
            for client in tuple(clients.values()):
                client.empty_cache()
        if trim_graphs := graph_trimmers.get(lane.device):
            trim_graphs()
    drain_all(lane.device)
    for other in list(lanes):
        if other.device == lane.device and other.pool._on_card == lane.pool._on_card:
            other.trim()


def _error(lane: Lane, nbytes: int, library: str, hopeless: bool) -> OutOfMemoryError:
    if not lane.pool._on_card:
        return out_of_memory(library, f"could not pin {pretty(nbytes)} of host memory")
    now = lane.snapshot()
    cause, advice = _diagnose(now, nbytes, hopeless)
    lines = [
        f"could not allocate {pretty(nbytes)} ({nbytes:,} bytes) for {library} "
        f"from the {now.pool} pool on GPU {now.device}: {advice}",
        f"  live {pretty(now.live_bytes)}, held {pretty(now.held_bytes)}, "
        f"reserved {pretty(now.reserved_bytes)}, "
        f"limit {'none' if now.limit_bytes is None else pretty(now.limit_bytes)}; "
        f"the card has {pretty(now.card_free_bytes)} free of {pretty(now.card_total_bytes)}",
    ]
    holders = [
        (group.nbytes, f"in {group.blocks:,} {group.library} block(s)" + _from(group.line))
        for group in grouped(now.blocks)
    ]
    holders.append((now.native_bytes or 0, "taken natively (not attributed)"))
    holders.append((lane.holding.graph_bytes(), "freed, but kept for CUDA graphs that are open"))
    if largest := sorted((holder for holder in holders if holder[0]), reverse=True)[:5]:
        lines.append("  largest holders (bridges.holders() names the variables):")
        lines += [f"    {pretty(size)} {what}" for size, what in largest]
    error = out_of_memory(library, "\n".join(lines))
    error.nbytes, error.cause = nbytes, cause
    for name in ("live_bytes", "held_bytes", "reserved_bytes", "limit_bytes", "card_free_bytes"):
        setattr(error, name, getattr(now, name))
    return error


def _from(line: str | None) -> str:
    return f" from {line}" if line else ""


def _diagnose(now: Snapshot, nbytes: int, hopeless: bool) -> tuple[str, str]:
    limit, in_use = now.limit_bytes, now.live_bytes + now.held_bytes
    idle = max(0, (now.reserved_bytes or 0) - in_use)
    room = idle + (now.card_free_bytes or 0)
    if limit is not None:
        room = min(room, limit - in_use)
    if limit is not None and nbytes > limit:
        return "limit", "that is more than the whole limit"
    if hopeless:
        return "card", "that is more than the whole card"
    if captures.paused() and now.held_bytes and room + now.held_bytes >= nbytes:
        return "paused", "held blocks cannot be reused during defer_cleanup() or a graph capture"
    if idle >= MIB and room >= nbytes:
        return "fragmentation", (
            f"fragmentation; {pretty(idle)} is idle, but in pieces that are too small and that "
            "the pool cannot give back"
        )
    if limit is not None and limit - in_use < idle + (now.card_free_bytes or 0):
        return "limit", "it would pass the limit"
    return "card", "the card is full"
