"""The pieces of GPU memory that a search has found, each once, with every name that it goes by."""

from __future__ import annotations

import sys
from typing import Any

from bridges._inspect.search import autograd, roots, weighing


class Findings:
    def __init__(self) -> None:
        self.memories: dict[int, weighing.Memory] = {}
        self.names: dict[int, dict[str, None]] = {}
        self._walk = roots.new_walk()
        self._graphs = autograd.Graphs()
        self._tensors: list[tuple[str, Any]] = []  # Their graphs have yet to be searched.

    def search(self, beginnings: roots.Roots) -> None:
        tensor_class = getattr(sys.modules.get("torch"), "Tensor", ())
        for name, array in self._walk.search(beginnings):
            self._add(name, weighing.weigh(array))
            if issubclass(type(array), tensor_class):
                self._add(f"{name}.grad", weighing.weigh(autograd.gradient_of(array)))
                self._tensors.append((name, array))
            elif type(array).__module__.partition(".")[0] == "warp":
                self._add(f"{name}.grad", weighing.weigh(getattr(array, "_grad", None)))

    def search_graphs(self) -> None:
        """This comes after `search`, so that a model's weights keep the model's names."""
        while self._tensors:
            name, tensor = self._tensors.pop()
            for kept in self._graphs.kept_by(tensor):
                for each in (kept, autograd.gradient_of(kept)):
                    new = [
                        piece for piece in weighing.weigh(each) if piece.key not in self.memories
                    ]
                    self._add(f"{name}.grad_fn", new)

    def unnamed(self, arrays: list[Any]) -> list[Any]:
        weighed = ((array, weighing.weigh(array)) for array in arrays)
        return [array for array, pieces in weighed if pieces and pieces[0].key not in self.memories]

    def _add(self, name: str, pieces: list[weighing.Memory]) -> None:
        for memory in pieces:
            self.memories.setdefault(memory.key, memory)
            self.names.setdefault(memory.key, {})[name] = None


def kept_by(beginnings: roots.Roots) -> int:
    """The bytes of GPU memory that these objects refer to."""
    return sum(memory.nbytes for memory in _memories(beginnings).values())


def in_stored_tracebacks() -> int:
    """The bytes that dropping them would free, since no variable refers to those too."""
    stored = _memories(roots.stored_tracebacks())
    named = _memories(roots.variables(sys._getframe())) if stored else {}
    return sum(memory.nbytes for key, memory in stored.items() if key not in named)


def _memories(beginnings: roots.Roots) -> dict[int, weighing.Memory]:
    findings = Findings()
    findings.search(beginnings)
    findings.search_graphs()
    return findings.memories
