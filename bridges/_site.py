"""`pool_bridges.pth` imports this as Python starts, if BRIDGES_POOL is set.

By then Python has not put every folder of packages on its path. After `pip install --user`, those
that we need may be in the system's folder, which comes later. So we begin once all are there.
"""

from __future__ import annotations

import builtins
import importlib
import site
import sys

_customize = site.execsitecustomize  # Python calls this when the path is complete.


def _begin() -> None:
    try:
        importlib.import_module("bridges._startup")
    except Exception as error:  # Python would not start, even for pip to mend this.
        print(f"bridges: BRIDGES_POOL has no effect, since we failed: {error!r}", file=sys.stderr)


def _begin_and_customize() -> None:
    _begin()
    _customize()


# A program may add our folder by itself: under -S, or after the start, whose end defines `quit`.
if sys.flags.no_site or hasattr(builtins, "quit"):
    _begin()
else:
    site.execsitecustomize = _begin_and_customize
