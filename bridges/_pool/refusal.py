"""The out-of-memory error: what was asked, what was there, and why it did not fit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from bridges._base.sizes import MIB, pretty
from bridges._pool import figures
from bridges._pool.device import DevicePool
from bridges._reports import card
from bridges._reports.snapshot import Snapshot, grouped
from bridges._reports.text import printable
from bridges.errors import OutOfMemoryError, out_of_memory

_MOST_PARTS, _MOST_GROUPS = 8, 5

# Each of these gives the bytes of GPU memory that stored tracebacks alone refer to.
traceback_finders: set[Callable[[], int]] = set()


def error_for(pool: DevicePool, nbytes: int, library: str, hopeless: bool) -> OutOfMemoryError:
    """A request is `hopeless` if it is larger than the whole limit or the whole card."""
    if not pool.on_card:
        return out_of_memory(library, f"could not pin {pretty(nbytes)} of host memory")
    now = figures.with_card(figures.read(pool), pool)
    cause, advice = _diagnose(now, nbytes, hopeless, pool.streams.captures.are_keeping())
    if cause != "paused" and not hopeless and (budget := pool.supply.budget) is not None:
        with pool.working():
            left, idle = budget.left(), pool.usage().idle_bytes()
        if max(0, left) + idle < nbytes:
            taken = f"{pretty(budget.nbytes - left)} of {pretty(budget.nbytes)}"
            cause, advice = "limit", f"it would pass the process_limit; the process has {taken}"
    lines = [
        f"could not allocate {pretty(nbytes)} ({nbytes:,} bytes) for {library} "
        f"from the {now.pool} pool on GPU {now.device}: {advice}",
        f"  live {pretty(now.live_bytes)}, held {pretty(now.held_bytes)}, "
        f"reserved {pretty(now.reserved_bytes)}, "
        f"limit {'none' if now.limit_bytes is None else pretty(now.limit_bytes)}; "
        f"the card has {pretty(now.card_free_bytes)} free of {pretty(now.card_total_bytes)}",
    ]
    lines += [f"    {pretty(part.nbytes)} {part.name}" for part in now.card[:_MOST_PARTS]]
    graphs = Counter(pool.locked(pool.held.graphs))
    lines += [
        f"  {pretty(kept)} is freed, but kept for the CUDA graph from {graph.line}"
        for graph, kept in graphs.most_common(_MOST_GROUPS)
    ]
    if groups := grouped(now.blocks)[:_MOST_GROUPS]:
        lines.append("  largest holders in the pool:")
        lines += [
            f"    {pretty(g.nbytes)} in {g.blocks:,} {g.library} block(s){_from(g.line)}"
            for g in groups
        ]
    if cause != "paused" and not hopeless and 2 * graphs.total() >= nbytes:
        lines.append("  Close or drop that graph, or free such arrays before its capture begins.")
    else:
        lines.append(f"  {_remedy(now, cause, nbytes, hopeless)}")
    error = out_of_memory(library, "\n".join(map(printable, lines)))
    error.nbytes, error.cause = nbytes, cause
    for name in ("live_bytes", "held_bytes", "reserved_bytes", "limit_bytes", "card_free_bytes"):
        setattr(error, name, getattr(now, name))
    return error


def _remedy(now: Snapshot, cause: str, nbytes: int, hopeless: bool) -> str:
    if hopeless:
        return "Ask for less at a time" + (", or raise the limit." if cause == "limit" else ".")
    if cause == "paused":
        return "Allocate this before defer_cleanup() or the capture begins."
    if cause == "fragmentation":
        return 'Allocate large arrays before small ones, or use install("driver").'
    # Dropping a traceback would take the user's post-mortem debugger away, so it is only named.
    in_traceback = sum(find() for find in traceback_finders)
    if in_traceback and in_traceback >= nbytes // 2:
        return (
            f"The stored traceback of an earlier error refers to {pretty(in_traceback)}: run "
            "%gpumem free, or set sys.last_exc, sys.last_value and sys.last_traceback to None."
        )
    if cause == "limit":
        return "Drop the arrays that bridges.holders() names, or raise the limit."
    return card.remedy(now.card, useless=(card.HELD, card.IDLE, card.CACHE))  # We have trimmed.


def _from(line: str | None) -> str:
    return f" from {line}" if line else ""


def _diagnose(now: Snapshot, nbytes: int, hopeless: bool, is_paused: bool) -> tuple[str, str]:
    limit, in_use = now.limit_bytes, now.live_bytes + now.held_bytes
    idle = max(0, (now.reserved_bytes or 0) - in_use)
    room = idle + (now.card_free_bytes or 0)
    if limit is not None:
        room = min(room, limit - in_use)
    if limit is not None and nbytes > limit:
        return "limit", "that is more than the whole limit"
    if hopeless:
        return "card", "that is more than the whole card"
    if is_paused and now.held_bytes and room + now.held_bytes >= nbytes:
        return "paused", "held blocks cannot be reused during defer_cleanup() or a graph capture"
    if idle >= MIB and room >= nbytes:
        return "fragmentation", (
            f"fragmentation; {pretty(idle)} is idle, but in pieces that are too small and that "
            "the pool cannot give back"
        )
    if limit is not None and limit - in_use < idle + (now.card_free_bytes or 0):
        return "limit", "it would pass the limit"
    return "card", "the card is full"
