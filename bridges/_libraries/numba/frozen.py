"""The values that a function had when Numba compiled it. Its twin must have the same ones."""

from __future__ import annotations

import contextlib
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

Values = tuple[dict[str, Any], dict[str, Any]]  # Its globals, and the variables of its closure.

_at_compiling: weakref.WeakKeyDictionary[Any, dict[object, Values]] = weakref.WeakKeyDictionary()


def note_and_compile(
    original: Callable[..., Any], function: Any, result: Any, arguments: Any, **options: Any
) -> Any:
    """Wraps Numba's `compile_cuda`."""
    _at_compiling.setdefault(function, {})[tuple(arguments)] = _values_of(function)
    return original(function, result, arguments, **options)


def copy_of(function: types.FunctionType, arguments: object = None) -> types.FunctionType:
    """A function with the values that it had for those types of arguments, or else at first."""
    known, now = _at_compiling.get(function, {}), _values_of(function)
    then = known.get(arguments) or next(iter(known.values()), now)
    closure = now[1] | then[1]
    cells = [
        types.CellType(closure[name]) if name in closure else types.CellType()
        for name in function.__code__.co_freevars
    ]
    copy = types.FunctionType(
        function.__code__, now[0] | then[0], function.__name__, function.__defaults__, tuple(cells)
    )
    copy.__qualname__, copy.__kwdefaults__ = function.__qualname__, function.__kwdefaults__
    return copy


def _values_of(function: types.FunctionType) -> Values:
    """Only the globals that it names are taken, so that no other array is kept alive."""
    names = {"__name__", "__builtins__", *_names_in(function.__code__)}
    closure = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            closure[name] = cell.cell_contents
    return {
        name: function.__globals__[name] for name in names & function.__globals__.keys()
    }, closure


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
