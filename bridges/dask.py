"""One pool in every worker of a Dask cluster."""

from __future__ import annotations

import inspect
from typing import Any

from bridges._api import install as _install
from bridges._base.packages import parse_libraries, plain
from bridges._inspect import tables
from bridges._reports import html, text
from bridges._reports.snapshot import Snapshot
from bridges.errors import MissingPackageError

try:
    from distributed import WorkerPlugin
except ImportError as error:
    raise MissingPackageError("bridges.dask needs distributed: pip install distributed") from error

__all__ = ["install", "snapshots"]

_PLUGIN = "bridges"


class _Plugin(WorkerPlugin):
    """Workers run plugins from the scheduler after their own, so dask-cuda's RMM pool exists."""

    def __init__(self, pool: str, options: dict[str, Any]) -> None:
        self.pool, self.options = pool, options

    def setup(self, worker: Any) -> None:
        _install.install(self.pool, **self.options)


class _Snapshots(dict[str, Snapshot]):
    """A dict that shows as one table."""

    def __repr__(self) -> str:
        return text.render([tables.cluster(self)])

    def _repr_html_(self) -> str:
        return html.render([tables.cluster(self)])


def install(client: Any, pool: str = "auto", **options: Any) -> Any:
    """Call `bridges.install(pool, **options)` in every worker: present, new and restarted.

    "auto" adopts an RMM pool that dask-cuda has set up. If a worker fails, its error is raised here
    and later workers get the earlier setting. With an asynchronous client, await the result.
    """
    if not isinstance(pool, str):
        raise TypeError(f"each worker makes its own pool, so give its name, not {pool!r}")
    if unknown := options.keys() - inspect.signature(_install.install).parameters.keys():
        raise TypeError(f"install() has no option {', '.join(sorted(unknown))}")
    if options.get("libraries") is not None:
        options["libraries"] = sorted(parse_libraries(options["libraries"]))
    _install.checked_options(pool, **{k: v for k, v in options.items() if k != "libraries"})
    return client.sync(_register, client, pool, options)


async def _register(client: Any, pool: str, options: dict[str, Any]) -> None:
    # Kept with the scheduler, so that workers yet to come also get the options left out this time.
    earlier = await client.get_metadata(_PLUGIN, None)
    if earlier is not None:
        pool, options = earlier[0] if plain(pool) == "auto" else pool, earlier[1] | options
    try:
        await client.register_plugin(_Plugin(pool, options), name=_PLUGIN)
    except Exception:
        if earlier is None:
            await client.unregister_worker_plugin(_PLUGIN)
        else:
            await client.register_plugin(_Plugin(*earlier), name=_PLUGIN)
        raise
    await client.set_metadata(_PLUGIN, [pool, options])


def snapshots(client: Any) -> Any:
    """A dict from each worker's address to its `bridges.snapshot()`, which shows as one table."""

    async def gather() -> _Snapshots:
        return _Snapshots(sorted((await client.run(_install.snapshot)).items()))

    return client.sync(gather)
