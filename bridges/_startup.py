"""Once this is imported, the first GPU library installs the pool that BRIDGES_POOL names.

`pool_bridges.pth` imports it as Python starts, if BRIDGES_POOL is set. So it must not import NumPy,
which reads settings that the program may yet make.
"""

from __future__ import annotations

import os

import wrapt

from bridges._base.packages import LIBRARIES, plain
from bridges._cuda import presence
from bridges._libraries import session
from bridges._libraries.torch.backend import EARLY_MODULE
from bridges.errors import BridgesError

POOL, LIMIT = "BRIDGES_POOL", "BRIDGES_LIMIT"
RECORDS = "_BRIDGES_RECORDS"  # `bridges run` names a folder here, for each process to write to.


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
        except (BridgesError, ValueError) as error:  # The program would blame its own import.
            given = " ".join(f"{n}={os.environ[n]!r}" for n in (POOL, LIMIT) if n in os.environ)
            raise SystemExit(f"bridges{' run' if is_in_run else f' ({given})'}: {error}") from None


def _install(needs_a_gpu: bool) -> None:
    from bridges._api import install

    pool, limit = os.environ[POOL], os.environ.get(LIMIT, "").strip() or None
    install.checked_options(pool, limit)
    try:
        presence.check()
    except BridgesError:
        if needs_a_gpu:
            raise
        return
    if install.current_pool() is not None:  # The program's own choice of a pool stands.
        pool = "auto"
    install.install(pool)
    if limit is not None:
        install.install(limit=limit)
    if folder := os.environ.get(RECORDS):
        from bridges._api import recording

        recording.begin(folder)


activation = _Activation()
# The order of these hooks matters, since those of `watch` must find the first one's work done.
wrapt.register_post_import_hook(activation.before_torch_loads, EARLY_MODULE)
session.watch()
for _library in LIBRARIES.values():
    wrapt.register_post_import_hook(activation.begin, _library.module)
