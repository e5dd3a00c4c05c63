"""Finding the instances of a class that keeps no list of them."""

from __future__ import annotations

import gc
import sys
from typing import Any


class Instances:
    """A search of all objects can take a tenth of a second, so it is made only for a new instance.

    Each instance refers to its class, and those that we have found are kept until the next search.
    So the class has gained a reference whenever there is a new one.
    """

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self.forget()

    def forget(self) -> None:
        self._found: list[Any] = []
        self._references = 0

    def find(self) -> list[Any]:
        if sys.getrefcount(self._kind) != self._references:
            self.forget()
            self._references = sys.getrefcount(self._kind)
            self._found = [
                each for each in gc.get_referrers(self._kind) if type(each) is self._kind
            ]
        return self._found
