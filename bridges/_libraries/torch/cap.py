"""Keeping PyTorch within its share of `process_limit`, by a memory fraction that only we see."""

from __future__ import annotations

from bridges._base.sizes import in_bytes
from bridges._cuda import api
from bridges._cuda.context import gpus
from bridges._libraries.torch.source import Calls
from bridges._pool.budget import Budget
from bridges._pool.library import give_back_idle_in_libraries, idle_in_libraries
from bridges._pool.pauses import let_others_finish
from bridges._pool.state import PoolState
from bridges._pool.ticker import Ticker

_SECONDS_BETWEEN_LOOKS = 0.01


class Cap:
    """Setting a fraction for another device gives it a context, so only those in use get one."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._ticker: Ticker | None = None

    def begin(self, pool: PoolState) -> None:
        """PyTorch has started. JAX grows and shrinks unseen, and so do devices come into use."""
        if self._ticker is None:
            self._ticker = Ticker("process_limit", _SECONDS_BETWEEN_LOOKS, lambda: share_out(pool))
        device, size = self._calls.get_device(), pool.options.process_limit
        if size is not None and not api.has_context(device):  # Its first tensor is on the way.
            Budget(device, in_bytes(size, api.card_bytes(device)), tuple).share_out()
        share_out(pool)

    def set(self, device: int, nbytes: int) -> None:
        calls = self._calls
        if self._ticker is not None:
            users = calls.users_fractions.setdefault(device, calls.users_fraction(device))
            calls.set_fraction(min(users, max(0, nbytes) / api.card_bytes(device)), device)

    def end(self) -> None:
        if self._ticker is None:
            return
        self._ticker.stop()
        self._ticker = None
        let_others_finish()  # One of them may be setting a share just now.
        while self._calls.users_fractions:
            device, users = self._calls.users_fractions.popitem()
            with gpus[device].working():
                self._calls.set_fraction(users, device)


def share_out(pool: PoolState) -> None:
    for each in pool.in_use():
        each.call_held(each.supply.share_out)
        with each.working():
            budget = each.supply.budget
            if budget is not None and idle_in_libraries(each.device) and budget.left() < 0:
                if each.streams.become_idle(True):
                    give_back_idle_in_libraries(each.device)
