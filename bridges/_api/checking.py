"""`check()`, and the moments at which it is called for the user."""

from __future__ import annotations

import functools
import sys

from bridges._base import sites
from bridges._base.endings import call_at_the_end
from bridges._checking import faults
from bridges._checking.guards import all_guards
from bridges._cuda import api
from bridges._pool.installed import installed
from bridges._pool.library import registry
from bridges._pool.streams import streams_of
from bridges.errors import CheckError, DriverError


def check() -> None:
    """Wait for the GPU, and raise what the checking mode has found and not yet reported.

    That is a CheckError for a write outside an array or after its free, or an IndexError from a
    kernel in a graph. Without `install(check=True)` there is nothing to find.
    """
    if is_on():
        for streams in list(streams_of.values()):
            streams.waits.for_all()
    for guards in all_guards:
        guards.read_all()
    for library in tuple(registry.values()):
        library.raise_faults()
    faults.raise_any()


def is_on() -> bool:
    return installed.pool is not None and installed.pool.options.wrap is not None


def report(*_: object) -> bool:
    """Print what `check` would raise. Returns whether there was anything."""
    try:
        if is_on() and not api.is_paused:
            check()
    except (CheckError, IndexError) as error:
        print(f"bridges: {type(error).__name__}: {error}", file=sys.stderr)
        report()  # Both kinds may be waiting.
        return True
    except DriverError:  # The program has met the broken context by itself.
        pass
    return False


def begin() -> None:
    """From now on, check at the end of each cell and of the process."""
    _check_at_exit()
    sites.on_shell_event("post_run_cell", report)


@functools.cache
def _check_at_exit() -> None:
    call_at_the_end(report, priority=1)
