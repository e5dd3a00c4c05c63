"""The tensors that a tensor keeps alive inside PyTorch, where the collector cannot see them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from bridges._arrays import tensors

_SAVED = "_raw_saved_"


def gradient_of(tensor: Any) -> Any:
    with contextlib.suppress(Exception):
        if tensor.is_leaf or tensor.retains_grad:  # Asking any other tensor gives a warning.
            return tensor.grad
    return None


class Graphs:
    """Goes through each node of autograd's graphs once."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}  # This keeps every id meaning one node.

    def kept_by(self, tensor: Any) -> Iterator[Any]:
        nodes = []
        with contextlib.suppress(Exception):
            nodes.append(tensor.grad_fn)
        while nodes:
            node = nodes.pop()
            if node is not None and id(node) not in self._seen:
                self._seen[id(node)] = node
                nodes += [following for following, _ in node.next_functions]
                yield from filter(tensors.is_tensor, _saved_in(node))


def _saved_in(node: Any) -> Iterator[Any]:
    """The raw forms are read, since unpacking would run the user's hooks, or recompute a value."""
    yield getattr(node, "variable", None)
    things = list(getattr(node, "__dict__", {}).values())  # A custom function may keep them there.
    kind: Any = type(node)
    for name in _names_of_saved(kind):
        with contextlib.suppress(Exception):  # A backward pass has freed it.
            saved = getattr(node, name)
            things += [each.data for each in (saved if type(saved) is tuple else (saved,)) if each]
    for thing in things:
        yield from thing if type(thing) in (tuple, list) else (thing,)


@functools.lru_cache(1024)
def _names_of_saved(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith(_SAVED)]
