"""A thread that looks at a library every few milliseconds, since that library tells us nothing."""

from __future__ import annotations

import atexit
import contextlib
import threading
from collections.abc import Callable

from bridges._cuda import api

# Our threads hold this while they call CUDA. A reset of a device holds it to keep them out.
in_background = threading.RLock()


class Ticker:
    """Calls `look` at intervals, from now until `stop`."""

    def __init__(self, name: str, seconds: float, look: Callable[[], object]) -> None:
        self._seconds, self._look = seconds, look
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"bridges: {name}", daemon=True)
        atexit.register(self._finish)
        with contextlib.suppress(RuntimeError):  # Python is exiting already.
            self._thread.start()

    def stop(self) -> None:
        self._stopped.set()

    def _finish(self) -> None:
        """The thread must not be inside CUDA while Python exits."""
        self.stop()
        if self._thread.is_alive() and api.device_count:
            self._thread.join()

    def _run(self) -> None:
        while not self._stopped.wait(self._seconds):
            if in_background.acquire(timeout=self._seconds):
                try:
                    # The program will meet a broken context by itself.
                    with contextlib.suppress(RuntimeError, MemoryError):
                        self._look()
                finally:
                    in_background.release()
        atexit.unregister(self._finish)
