"""State behind a lock that a finalizer never has to wait for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from bridges._base.interrupts import absorb
from bridges._base.lock import Lock

Result = TypeVar("Result")


class Guarded:
    """A subclass's state changes only in `_apply`, or in work that is passed to `locked`.

    A finalizer can run in any thread and in the middle of anything, so it must not wait. It calls
    `submit`, which puts its change on a queue. Whoever holds the lock empties that queue, and looks
    at it once more after letting go.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._queue: list[Any] = []  # Anyone may append. Only the lock's holder removes.
        # Dropping these objects runs other people's finalizers, so it is done outside the lock.
        self._to_drop: list[object] = []

    def is_locked_here(self) -> bool:
        return self._lock.is_mine()

    def renew_lock(self) -> None:
        """Start with a free lock. A forked child needs one, since the old holder may be gone."""
        if not self._lock.is_mine():
            self._lock = Lock()

    def submit(self, change: Any) -> None:
        """Apply `change` now, or leave it to the lock's holder. This never waits or raises."""
        if self._queue or not self._apply_if_free(change):
            self._queue.append(change)
        self._settle()

    def locked(self, work: Callable[..., Result], *args: Any) -> Result:
        """Call `work` under the lock, after every change that was submitted earlier.

        If this thread holds the lock already, it was interrupted in the middle of a change. The
        work is then called as things stand, so it may read and submit, but change nothing.
        """
        if self._lock.is_mine():
            return work(*args)
        # The release is inside the `try`, so that no interrupt can leave the lock taken.
        try:
            self._lock.acquire()
            self._apply_queue()
            result = work(*args)
            self._apply_queue()
            self._lock.release()
        except BaseException:
            self._abandon()
            raise
        finally:
            self._settle()
        return result

    def _settle(self) -> None:
        while self._queue and self._apply_if_free(None):
            pass
        if self._to_drop and not self._lock.is_mine():
            self._to_drop.clear()

    def _apply_if_free(self, change: Any) -> bool:
        """Apply `change`, or for None the whole queue. Return False if the lock is taken."""
        if self._lock.is_mine():
            return False
        try:
            if not self._lock.try_acquire():
                return False
            if change is None:
                self._apply_queue()
            else:
                self._apply(change)
                self._after_changes()
            self._lock.release()
        except BaseException as error:
            self._abandon()
            absorb(error)
        return True

    def _apply_queue(self) -> None:
        queue, done = self._queue, 0
        while done < len(queue):
            change = queue[done]
            queue[done] = None  # After an exception, the next round passes over this place.
            done += 1
            if change is not None:
                self._apply(change)
        if done:
            del queue[:done]
            self._after_changes()

    def _abandon(self) -> None:
        """Let go of the lock after an exception."""
        if self._lock.is_mine():
            try:
                self._repair()
            finally:
                self._lock.release()

    # A subclass overrides these three. Each is called under the lock.

    def _apply(self, change: Any) -> None:
        raise NotImplementedError

    def _after_changes(self) -> None:
        """The queue has just been emptied."""

    def _repair(self) -> None:
        """An exception may have stopped a change halfway. Make the state agree with itself."""
