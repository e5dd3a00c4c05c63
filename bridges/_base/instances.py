"""Finding the instances of a class that keeps no list of them."""

from __future__ import annotations

import gc
import sys
from typing import Any

from bridges._base.leak import leak


class Instances:
    """A search of all objects can take a tenth of a second, so it is made only for a new instance.

    Each instance refers to its class, and those that we have found are kept until the next search.
    So the class has gained a reference whenever there is a new one.
    """

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._found: list[Any] = []
        self._references = 0
        self._left_out: set[int] = set()

    def leave_out(self, instances: list[Any]) -> None:
        """These are never found again. They are kept for good, so no other gets their ids."""
        leak(instances)
        self._left_out.update(map(id, instances))
        self._references = 0

    def find(self) -> list[Any]:
        if sys.getrefcount(self._kind) != self._references:
            self._found = []
            self._references = sys.getrefcount(self._kind)
            self._found = [
                each
                for each in gc.get_referrers(self._kind)
                if type(each) is self._kind and id(each) not in self._left_out
            ]
        return self._found
