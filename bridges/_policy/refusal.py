"""The out-of-memory error: what was asked, what was there, and why it did not fit."""

from __future__ import annotations

from bridges._cuda import captures
from bridges._policy import figures
from bridges._policy.device_pool import DevicePool
from bridges._reports.snapshot import Snapshot, grouped
from bridges._sizes import MIB, pretty
from bridges.errors import OutOfMemoryError, out_of_memory


def error_for(pool: DevicePool, nbytes: int, library: str, hopeless: bool) -> OutOfMemoryError:
    """A request is `hopeless` if it is larger than the whole limit or the whole card."""
    if not pool.on_card:
        return out_of_memory(library, f"could not pin {pretty(nbytes)} of host memory")
    now = figures.read(pool)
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
    kept = pool.engine.locked(pool.engine.held.graph_bytes)
    holders.append((kept, "freed, but kept for CUDA graphs that are open"))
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
