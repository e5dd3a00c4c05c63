"""The installed pool, and attaching each library to it whenever that library is imported."""

from __future__ import annotations

import functools
import importlib
import threading
import warnings
import weakref
from types import ModuleType

import wrapt

from bridges._clients import libraries, torch
from bridges._clients.libraries import LIBRARIES
from bridges._core import loans
from bridges._core.client import Client, clients, known
from bridges._core.driver import api
from bridges._core.options import Options
from bridges._core.pinned import pinned
from bridges._core.pool import Pool

lock = threading.RLock()
pool: Pool | None = None
options = Options()
wanted: frozenset[str] | None = None  # None stands for every library

# Pools that still free blocks without being installed. They hold none, as no allocation would come
# to move held blocks along, and they follow the installed pool's `stream_safe`.
_bystanders: weakref.WeakSet[Pool] = weakref.WeakSet()

_REPLACE_ALLOCATORS_ON_IMPORT = ("cudf", "cuml")


def watch() -> None:
    """Follow the libraries from now on. Even with no pool installed, fences must avoid captures."""
    if not libraries.simulated():
        _watch()


@functools.cache
def _watch() -> None:
    known.extend(LIBRARIES)
    for name, library in LIBRARIES.items():
        wrapt.register_post_import_hook(functools.partial(_on_import, name), library.module)
    for module in _REPLACE_ALLOCATORS_ON_IMPORT:
        wrapt.register_post_import_hook(_take_back, module)


def _on_import(name: str, _: ModuleType) -> None:
    client = importlib.import_module(f"{__package__}.{LIBRARIES[name].client}").make_client(name)
    client.name = name
    with lock:
        clients[name] = client
        if pool is not None:
            _join(client, pool)


def _take_back(_: ModuleType) -> None:
    with lock:
        for client in tuple(clients.values()):
            if pool is not None and client.pool is pool:
                client.join(pool)


def switch(new: Pool, new_options: Options, names: frozenset[str] | None, *, strict: bool) -> None:
    """Install `new`. If that fails, everything is as it was.

    Unless `strict`, a library that cannot join gives a warning; one in `names` is always an error.
    """
    api.start()
    watch()
    _import_named(new, names)
    with lock:
        old, old_options, old_names, options_before = pool, options, wanted, new._options
        try:
            _attach_all(new, new_options, names, strict=strict and new is not old, named=strict)
        except BaseException:
            if new is not old:
                _detach_all()
                new._configure(options_before)
            if old is not None:
                with warnings.catch_warnings(action="ignore"):
                    _attach_all(old, old_options, old_names, strict=False, named=False)
            raise
        if old is not None and old is not new:
            stand_by(old)
            for lane in tuple(new._lanes.values()):
                lane.announce()  # the old pool's limit is now off the libraries' own pools


def _import_named(new: Pool, names: frozenset[str] | None) -> None:
    """Before we take our lock, since a thread that is importing takes it in a hook."""
    try:
        if names and "torch" in names:
            torch.prepare(new)
        for name in sorted(names or ()):
            libraries.require(name)
    finally:
        torch.prepare(pool if _is_wanted("torch") else None)


def ensure(kind: type[Pool]) -> Pool:
    """The installed pool if it is a `kind`, else a new one, installed."""
    if not isinstance(pool, kind):
        new = kind()
        with lock:
            if not isinstance(pool, kind):
                switch(new, options, wanted, strict=False)
    assert pool is not None
    return pool


def end() -> None:
    with lock:
        old = pool
        if old is not None:
            _detach_all()
            stand_by(old)


def _attach_all(
    new: Pool, new_options: Options, names: frozenset[str] | None, *, strict: bool, named: bool
) -> None:
    global pool, wanted
    if new is not pool:
        _detach_all()
    _bystanders.discard(new)
    new._configure(new_options)
    _follow(new_options)
    wanted = names
    torch.prepare(new if _is_wanted("torch") else None)
    pool = new
    for name in LIBRARIES:
        if client := clients.get(name):
            must = (named and names is not None) or (strict and not client.optional)
            _join(client, new, must=must)


def _is_wanted(name: str) -> bool:
    return wanted is None or name in wanted


def _join(client: Client, target: Pool, *, must: bool = False) -> None:
    if _is_wanted(client.name):
        client.join(target, must=must)
    else:
        client.leave("left out by libraries=")


def _detach_all() -> None:
    global pool, wanted
    pool = wanted = None
    for client in tuple(clients.values()):
        client.leave("")
    torch.prepare(None)
    _follow(Options())


def _follow(new_options: Options) -> None:
    global options
    options = new_options
    loans.configure(new_options)
    pinned.follow(new_options)
    for bystander in list(_bystanders):
        bystander._configure(Options(stream_safe=new_options.stream_safe, hold_limit=0))


def stand_by(old: Pool) -> Pool:
    _bystanders.add(old)
    _follow(options)
    old.trim()
    return old
