"""Calling a function as the process ends."""

from __future__ import annotations

from collections.abc import Callable


def call_at_the_end(function: Callable[[], object], priority: int) -> None:
    """Unlike an exit handler, this also runs in the workers that multiprocessing forks.

    The higher priority comes first. Such a worker inherits the call while `function` is alive.
    """
    import multiprocessing.util  # The import adds an exit handler, which few programs need.

    def register(function: Callable[[], object]) -> None:
        multiprocessing.util.Finalize(None, function, exitpriority=priority)

    register(function)
    multiprocessing.util.register_after_fork(function, register)
