"""Allocating for the libraries that tell us of a free by its address alone."""

from __future__ import annotations

import weakref
from typing import Any

from bridges._engine.blocks import Owner, own
from bridges._interrupts import is_interrupt, raise_later
from bridges._policy.allocator import Allocator, Allocators
from bridges.errors import StateError


class ByAddress:
    """One library's blocks on one device.

    C++ code may point at these methods without owning them, so this object may have to be kept for
    good. That is why it does not keep its pool alive. It needs no lock, because each step is one
    operation on a dict or a list, and an address is not handed out again until it has left here.
    """

    def __init__(self, allocators: Allocators, device: int, library: str) -> None:
        self._allocators = weakref.ref(allocators)
        self._device = device
        self._library = library
        self._owners: dict[int, Owner] = {}
        # After a reset of the device, a dead buffer and a live one can have the same address. Their
        # frees look alike, so the live block is released by the last of them.
        self._dead: dict[int, list[Owner]] = {}

    def allocate(self, nbytes: int, stream: Any = None) -> int:
        block = self._allocator().take(nbytes, self._library, stream)
        if block.ptr:
            dead = self._owners.get(block.ptr)
            if dead is not None:
                self._dead.setdefault(block.ptr, []).append(dead)
            self._owners[block.ptr] = own(block)
        return block.ptr

    def allocate_for_cpp(self, nbytes: int, stream: Any) -> int:
        """C++ would turn Ctrl-C into a RuntimeError, so it is raised after C++ has returned."""
        try:
            return self.allocate(nbytes, stream)
        except BaseException as error:
            if not is_interrupt(error):
                raise
            interrupt = error
        try:
            return self.allocate(nbytes, stream)
        finally:
            raise_later(interrupt)

    def deallocate(self, ptr: Any, nbytes: int = 0, stream: Any = None) -> None:
        """C++ may call this while an exception is on its way. Only a finalizer sets that aside."""
        ptr = ptr if type(ptr) is int else int(ptr)
        if ptr in self._dead:
            try:
                self._dead[ptr].pop()
                return
            except IndexError:
                pass
        self._owners.pop(ptr, None)

    def _allocator(self) -> Allocator:
        allocators = self._allocators()
        if allocators is None:
            raise StateError(f"this resource of {self._library}'s belongs to a pool that is gone")
        return allocators.on(self._device)
