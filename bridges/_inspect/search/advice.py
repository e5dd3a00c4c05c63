"""Saying where the memory is when a program runs out, whichever library it was that did."""

from __future__ import annotations

import re
import sys
from typing import Any

from bridges._base import sites
from bridges._cuda import api
from bridges._pool import figures, refusal
from bridges._pool.installed import installed
from bridges._reports import card, text

_JAXS_MESSAGE = re.compile(r"RESOURCE_EXHAUSTED.*out.of.memory", re.IGNORECASE | re.DOTALL)


def register() -> None:
    refusal.traceback_finders.add(_in_stored_tracebacks)
    sites.on_shell_event("post_run_cell", _after_cell)


def _in_stored_tracebacks() -> int:
    from bridges._inspect.search import findings  # Few programs ever need this.

    return findings.in_stored_tracebacks()


def _after_cell(result: Any) -> None:
    """PyTorch and JAX raise errors of their own, which know nothing of the other libraries."""
    if installed.pool is None or not _is_out_of_memory(getattr(result, "error_in_exec", None)):
        return
    pool = installed.pool.on(api.current_device())
    now = figures.with_card(figures.read(pool, blocks=False), pool)
    title, remedy = f"Where the memory of GPU {now.device} is", card.remedy(now.card)
    table = card.table(title, now.card, now.card_free_bytes or 0, [remedy])
    print(text.render([table]), file=sys.stderr)


def _is_out_of_memory(error: BaseException | None) -> bool:
    package, name = type(error).__module__.partition(".")[0], type(error).__name__
    if package in ("jax", "jaxlib") or isinstance(error, ValueError):
        return bool(_JAXS_MESSAGE.search(str(error)))
    return package == "torch" and name == "OutOfMemoryError"
