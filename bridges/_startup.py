"""Once this is imported, the first GPU library installs the pool that BRIDGES_POOL names.

`_site` imports it as Python starts, if BRIDGES_POOL is set. So it must not import NumPy, which
reads settings that the program may yet make.
"""

from __future__ import annotations

import os
from typing import Any

import wrapt

from bridges._base.packages import LIBRARIES, plain, simulated
from bridges._cuda import presence
from bridges._libraries import session
from bridges._libraries.torch.backend import EARLY_MODULE
from bridges._pool.installed import installed
from bridges.errors import BridgesError

POOL = "BRIDGES_POOL"
LIMITS = {"limit": "BRIDGES_LIMIT", "process_limit": "BRIDGES_PROCESS_LIMIT"}
CHECK = "BRIDGES_CHECK"
RECORDS = "_BRIDGES_RECORDS"  # `bridges run` names a folder here, for each process to write to.
_SWITCH = dict.fromkeys(["1", "true", "yes", "on"], True)
_SWITCH |= dict.fromkeys(["0", "false", "no", "off"], False)


class _Activation:
    def __init__(self) -> None:
        self.has_begun = False
        # Other processes go on without a GPU, as a worker does that has been given none.
        self.needs_a_gpu_in = 0  # This is the id of a process.

    def before_torch_loads(self, module: object) -> None:
        """PyTorch shares the driver's pool only if that is installed by now."""
        if plain(os.environ.get(POOL, "")) == "driver":
            self.begin(module)

    def begin(self, _: object) -> None:
        if self.has_begun or not os.environ.get(POOL, "").strip():
            return
        self.has_begun = True
        is_in_run = self.needs_a_gpu_in == os.getpid()
        try:
            _install(is_in_run)
        except (
            BridgesError,
            TypeError,
            ValueError,
        ) as error:  # The program would blame its own import.
            names = [name for name in (POOL, *LIMITS.values(), CHECK) if os.environ.get(name)]
            given = " ".join(f"{name}={os.environ[name]!r}" for name in names)
            raise SystemExit(f"bridges{' run' if is_in_run else f' ({given})'}: {error}") from None


def limits() -> dict[str, Any]:
    """The options of `install` that the environment sets."""
    given = {option: os.environ.get(name, "").strip() for option, name in LIMITS.items()}
    return {option: value for option, value in given.items() if value}


def _install(needs_a_gpu: bool) -> None:
    from bridges._api import install

    pool, options = os.environ[POOL], limits()
    if is_on := _SWITCH.get(check := os.environ.get(CHECK, "").strip().lower(), check):
        options["check"] = is_on
    install.checked_options(pool, **options)
    if simulated() and not needs_a_gpu:
        return
    try:
        presence.check()
    except BridgesError:
        if needs_a_gpu:
            raise
        return
    if installed.pool is not None and installed.pool.is_named:  # The program's own choice stands.
        pool = "auto"
    install.install(pool, **options)
    if folder := os.environ.get(RECORDS):
        from bridges._api import recording

        recording.begin(folder, is_main=needs_a_gpu)


activation = _Activation()
# The order of these hooks matters, since those of `watch` must find the first one's work done.
wrapt.register_post_import_hook(activation.before_torch_loads, EARLY_MODULE)
session.watch()
for _library in LIBRARIES.values():
    wrapt.register_post_import_hook(activation.begin, _library.module)
