"""Searching the object graph for arrays, and spelling out the way to each.

A million objects must take about a second, so the search goes a group at a time through functions
written in C, and remembers only which group an object was found from. The exact parent is worked
out afterwards, for the few objects that lead to an array.
"""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import re
import reprlib
import sys
import types
from collections.abc import Iterable, Iterator
from itertools import compress, repeat
from operator import indexOf, not_
from typing import Any

from bridges._base.guarded import Guarded
from bridges._inspect.search import weighing
from bridges._inspect.search.frames import frame_locals
from bridges._libraries.by_address import ByAddress
from bridges._pool.library import Library
from bridges._pool.pool import Pool
from bridges._pool.state import PoolState

_GROUP = 256
# These list blocks, and own none.
_OURS = frozenset(map(id, (Pool, PoolState, Guarded, Library, ByAddress)))
_ROOT = re.compile(r"(?:(?! -> |\.tb_|\.__traceback__|\.f_back).)*")
_KEYS = reprlib.Repr()
_KEYS.maxstring = _KEYS.maxother = 120
_DESCRIPTORS = types.MemberDescriptorType, types.GetSetDescriptorType


class _Final(str):
    """A name to which no further step is added."""


class Walk:
    def __init__(self, not_through: Iterable[object] = ()) -> None:
        modules = [m for m in list(sys.modules.values()) if issubclass(type(m), types.ModuleType)]
        walls = [sys.modules, *modules, *map(own_attributes, modules), *not_through]
        self._found_from: dict[int, list[Any] | None] = dict.fromkeys(map(id, walls))
        self._names: dict[int, str] = {}
        self._kinds: dict[int, type] = {}  # These are by id, since a class may be unhashable.
        self._stops: set[int] = set()
        self._array_kinds: set[int] = set()
        self._parents: dict[int, dict[int, Any]] = {}
        self._steps: dict[int, dict[int, Any]] = {}
        self._asked: collections.Counter[int] = collections.Counter()
        self._visited: list[list[Any]] = []  # This keeps every id meaning one object.

    def search(self, roots: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        """Each name that an array goes by. What an earlier search went through is passed over."""
        level = []
        for name, root in roots:
            self._learn(type(root))
            if id(type(root)) in self._array_kinds:
                yield name, root
            elif id(root) not in self._found_from and id(type(root)) not in self._stops:
                self._found_from[id(root)], self._names[id(root)] = None, name
                level.append(root)
        while level:
            self._visited.append(level)
            below: list[Any] = []
            for start in range(0, len(level), _GROUP):
                group = level[start : start + _GROUP]
                if self._expand(group, below):
                    yield from self._arrays_in(group)
            level = below

    def _expand(self, group: list[Any], below: list[Any]) -> bool:
        """Add the group's unseen children to `below`. True if any child is an array."""
        children = list(filter(gc.is_tracked, gc.get_referents(*group)))
        kinds = _ids_of_types(children)
        for kind in set(kinds).difference(self._kinds):
            self._learn(type(children[kinds.index(kind)]))
        if not self._stops.isdisjoint(kinds):
            children = list(compress(children, map(not_, map(self._stops.__contains__, kinds))))
        seen, ids = self._found_from, list(map(id, children))
        unseen = map(not_, map(seen.__contains__, ids))
        new = dict(compress(zip(ids, children, strict=True), unseen))
        seen.update(zip(new, repeat(group)))
        below += new.values()
        return not self._array_kinds.isdisjoint(kinds)

    def _learn(self, kind: type) -> None:
        self._kinds[id(kind)] = kind
        if weighing.scale_for(kind):
            self._array_kinds.add(id(kind))
        if id(kind) in self._array_kinds or any(base in _OURS for base in map(id, kind.__mro__)):
            self._stops.add(id(kind))

    def _arrays_in(self, group: list[Any]) -> Iterator[tuple[str, Any]]:
        for parent in group:
            children = gc.get_referents(parent)
            are_arrays = map(self._array_kinds.__contains__, _ids_of_types(children))
            for child in compress(children, are_arrays):
                yield self._joined(self._name(parent), parent, child), child

    def _name(self, thing: Any) -> str:
        path = [thing]
        while id(path[-1]) not in self._names:
            path.append(self._parent(path[-1]))
        for holder, held in itertools.pairwise(reversed(path)):
            self._names[id(held)] = self._joined(self._names[id(holder)], holder, held)
        return self._names[id(thing)]

    def _joined(self, name: str, holder: Any, held: Any) -> str:
        if isinstance(name, _Final):
            return name
        if final := _name_for_all_inside(holder, name):
            return _Final(final)
        step = self._step(holder, held)
        if type(holder) is types.FrameType:  # The way through a traceback is no help.
            return f"{_ROOT.match(name)[0].rstrip()} -> {step}"  # type: ignore[index]
        if name.endswith(".__dict__") and step.startswith("['"):
            return f"{name.removesuffix('__dict__')}{step[2:-2]}"
        name += step
        return name if len(name) < 240 else f"{name[:100]}...{name[-100:]}"

    def _parent(self, child: Any) -> Any:
        group = self._found_from[id(child)]
        assert group is not None
        if len(group) == 1:
            return group[0]
        if self._is_rare(group):
            holds = (parent for parent in group if id(child) in map(id, self._children(parent)))
            return next(holds, group[0])
        if id(group) not in self._parents:
            parents = self._parents[id(group)] = {}
            for parent in reversed(group):
                parents.update(dict.fromkeys(map(id, self._children(parent)), parent))
        return self._parents[id(group)].get(id(child), group[0])  # A thread may have moved it.

    def _children(self, parent: Any) -> list[Any]:
        """Spelling out a step moves an object's attributes into a dict that we never saw."""
        children = gc.get_referents(parent)
        if id(parent) in self._steps:
            children += own_attributes(parent).values()
        return children

    def _is_rare(self, container: object) -> bool:
        """Whether a scan will do. A container that is asked about often gets an index."""
        self._asked[id(container)] += 1
        return self._asked[id(container)] <= 8

    def _step(self, holder: Any, held: Any) -> str:
        if type(holder) is list and self._is_rare(holder):
            with contextlib.suppress(ValueError):
                return f"[{indexOf(map(id, holder), id(held))}]"
        if id(holder) not in self._steps:
            self._steps[id(holder)] = _steps_from(holder)
        step: Any = self._steps[id(holder)].get(id(held))
        if step is None:
            return f".<{type(held).__name__}>"
        return step if type(step) is str else f"[{_KEYS.repr(step[0])}]"


def _name_for_all_inside(holder: Any, name: str) -> str | None:
    """The way through the insides of these objects would be long, and of no use to anyone."""
    kind = type(holder).__name__
    if kind in ("CUDADispatcher", "MLIRDispatcher"):
        return f"{name} (a compiled kernel, which keeps the arrays that it refers to)"
    if kind == "PjitFunction":
        return f"{name} (a jitted function, which keeps the arrays that it refers to)"
    if kind in ("Jaxpr", "ClosedJaxpr"):
        function = getattr(getattr(holder, "debug_info", None), "func_src_info", "")
        return f"(the constants of the jitted function {function})"
    return None


def _ids_of_types(things: list[Any]) -> list[int]:
    return list(map(id, map(type, things)))


def own_attributes(thing: object) -> dict[str, Any]:
    """Without running any code of the object's."""
    try:
        return object.__getattribute__(thing, "__dict__")  # type: ignore[no-any-return]
    except Exception:
        return {}


def _steps_from(holder: Any) -> dict[int, Any]:
    """For each child's id: the text that leads to it, or its key in a 1-tuple."""
    kind = type(holder)
    frame = holder.gi_frame if kind is types.GeneratorType else holder
    if type(frame) is types.FrameType:
        prefix = f"{frame.f_code.co_name}(): " if frame is holder else "."
        return {id(value): prefix + name for name, value in frame_locals(frame).items()}
    steps: dict[int, Any] = {}
    for container in (list, tuple, collections.deque):
        if issubclass(kind, container):
            items = list(container.__iter__(holder))
            steps = dict(zip(map(id, items), zip(range(len(items))), strict=True))
    if issubclass(kind, dict):
        pairs = list(dict.items(holder))
        steps = {id(value): (key,) for key, value in pairs}
    for base in kind.__mro__:
        built_in = base.__module__ == "builtins"
        for name, slot in list(vars(base).items()):
            if type(slot) in _DESCRIPTORS[: 1 + built_in] and name != "__class__":
                try:
                    value = slot.__get__(holder)
                except Exception:
                    continue
                steps.setdefault(id(value), f".{name}")
    attributes = own_attributes(holder)
    steps[id(attributes)] = ".__dict__"
    steps.update({id(value): f".{name}" for name, value in list(attributes.items())})
    return steps
