"""Telling RMM's resources apart: the user's, ours, and what each draws on."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import Any

import rmm

from bridges._pool.library import registry
from bridges.errors import StateError

thread = threading.local()  # It has `recovering` set while RMM waits for us to make room.


def chain(resource: Any) -> Iterator[Any]:
    """A resource, then each that it draws on."""
    while resource is not None:
        yield resource
        resource = getattr(resource, "upstream_mr", None)


def is_stateless(resource: Any) -> bool:
    return type(resource) in (rmm.mr.CudaMemoryResource, rmm.mr.ManagedMemoryResource)


def store_of(resource: Any) -> object:
    """The key of the memory that a resource keeps, or None if it keeps none that we can measure."""
    for each in chain(resource):
        if hasattr(each, "pool_size"):
            return each
        if hasattr(each, "pool_handle"):
            return int(each.pool_handle())
    return None


def is_ours(resource: Any) -> bool:
    return resource in attached().ours.copy().values()


def users_resource(device: int) -> Any:
    """The resource that the user has set, before us or since; None for RMM's default."""
    resource = rmm.mr.get_per_device_resource(device)
    if is_ours(resource) or attached().wrapped(device):
        resource = attached().before[device]
    return None if type(resource) is rmm.mr.CudaMemoryResource else resource


def can_change_resource(device: int) -> bool:
    """Not while RMM waits to retry on the present one, nor reaches it under a user's adaptor."""
    if getattr(thread, "recovering", False):
        return False
    return not (attached().wrapped(device) and device in attached().native)


def attached() -> Any:
    """The `RmmLibrary`, which imports this module."""
    library = registry["rmm"]
    if not hasattr(library, "ours"):
        raise StateError(f"RMM cannot be used: {library.refusal}")
    return library
