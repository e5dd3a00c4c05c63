"""Having one device's pool follow a change of the options, or of the kind of source."""

from __future__ import annotations

from bridges._base.sizes import in_bytes
from bridges._pool.budget import Budget
from bridges._pool.device import DevicePool
from bridges._pool.source import LARGE_BYTES, Terms


def configure(pool: DevicePool) -> None:
    options = pool.state.options
    sizes = options.limit, options.process_limit, pool.library_limit
    limit = min([in_bytes(n, pool.card_bytes) for n in sizes if n is not None], default=None)
    cap = options.process_limit and in_bytes(options.process_limit, pool.card_bytes)
    pool.supply.budget = None if cap is None else Budget(pool.device, cap, pool.supply.sources)
    _follow_wrap(pool)
    holds = (pool.source.caches or options.hold_limit is not None) and options.wrap is None
    hold_bytes = options.hold_bytes(pool.card_bytes, limit) if holds else 0
    if options.stream_safe and pool.streams.has_unsafe_frees and not options.is_resting:
        pool.streams.has_unsafe_frees = False
        pool.streams.waits.for_all()
    pool.locked(pool.held.configure, hold_bytes, options.stream_safe, pool.source.is_shared)
    is_new_limit = limit != pool.limit
    if is_new_limit:
        pool.drain()
    elif pool.index.regions:
        pool.call_held(pool.held.poll, None)
    large_bytes = min(LARGE_BYTES, pool.card_bytes // 256, (limit or pool.card_bytes) // 64)
    pool.surplus.configure(large_bytes, min(pool.card_bytes, cap or pool.card_bytes))
    follow_terms(pool, Terms(limit, options.stream_safe, large_bytes, options.is_resting))
    if is_new_limit:
        if limit is not None and (pool.usage().reserved or 0) > limit:
            pool.trim_sources()
        pool.announce()


def _follow_wrap(pool: DevicePool) -> None:
    wrap, wrapper = pool.state.options.wrap, pool.supply.wrapper
    if wrap is not None and wrapper is None:
        pool.drain()  # Held regions would serve again as they are.
        pool.supply.wrapper = wrap(pool)
    elif wrap is None and wrapper is not None:
        pool.supply.wrapper = None
        pool.call_held(wrapper.trim)


def follow_terms(pool: DevicePool, terms: Terms | None = None) -> None:
    """Have the source follow the terms and the user's settings, if need be by a successor."""
    with pool.working():
        is_replaced = pool.locked(pool.supply.follow, terms or pool.supply.terms)
    if is_replaced:
        _leave_earlier_sources(pool)


def follow_kind(pool: DevicePool) -> None:
    """Take new blocks from the pool's present kind of source. Older ones go back to theirs."""
    kind, home = pool.state.kind_for(pool.device), pool.state.home
    if kind is pool.kind:
        return
    with pool.working():
        source = None if kind is home else kind.open(pool.device)
        pool.locked(pool.supply.move_to, source, pool.kind is home)
    pool.kind = kind
    follow_terms(pool)
    _leave_earlier_sources(pool)
    pool.announce()


def _leave_earlier_sources(pool: DevicePool) -> None:
    pool.call_held(pool.held.place_again)
    pool.drain(False)
    with pool.working():
        left = pool.supply.idle_elsewhere() + sum([r.size for r in pool.locked(pool.held.regions)])
    if left and pool.streams.become_idle(True, is_patient=left >= pool.surplus.large):
        pool.drain()
        pool.call_held(pool.supply.trim_others)
