"""A weak set that one thread may go through while another adds to it."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

Member = TypeVar("Member")


class WeakSet(Generic[Member]):
    """Going through the standard library's raises an error if another thread changes it."""

    def __init__(self) -> None:
        self._members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()

    def add(self, member: Member) -> None:
        self._members[id(member)] = member

    def discard(self, member: Member) -> None:
        self._members.pop(id(member), None)

    def __iter__(self) -> Iterator[Member]:
        members = [reference() for reference in self._members.valuerefs()]
        return iter([member for member in members if member is not None])
