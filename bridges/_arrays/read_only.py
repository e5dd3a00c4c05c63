"""The types with which numba-cuda refuses to compile a kernel that writes to a read-only array.

Numba's own flag on an array type stops only a plain store. This imports numba-cuda.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any

from numba.cuda import cache_hints, extending, models, stubs, types
from numba.cuda.core import errors, ir, rewrites
from numba.cuda.datamodel import default_manager
from numba.cuda.typeconv import Conversion, rules

_STORES = [cache_hints.stcg, cache_hints.stcs, cache_hints.stwb, cache_hints.stwt]
# Each of these writes to its first argument.
_WRITERS = _STORES + [each for each in vars(stubs.atomic).values() if isinstance(each, type)]


class ReadOnlyArray(types.Array):
    """This class tells our views from the arrays that Numba itself takes for read-only."""

    def copy(self, *args: Any, **kwargs: Any) -> Any:
        """Numba makes the types of slices and other views with this."""
        it = super().copy(*args, **kwargs)
        return it if it.mutable else ReadOnlyArray(it.dtype, it.ndim, it.layout, readonly=True)


class ReadOnlyRecord(types.Record):
    def __init__(self, writable: Any) -> None:
        self.writable = writable
        fields = writable.fields.items()
        copies = [(name, field._asdict() | {"type": _copy(field.type)}) for name, field in fields]
        super().__init__(copies, writable.size, writable.aligned)
        self.name = f"readonly {writable.name}"

    def can_convert_to(self, context: Any, other: Any) -> Any:
        """This lets a kernel store it in another array."""
        return Conversion.safe if other == self.writable else None


class ReadOnlyField(types.NestedArray):
    def __init__(self, writable: Any) -> None:
        super().__init__(_copy(writable.dtype), writable.shape)
        self.name, self.mutable = f"readonly {writable.name}", False


_OURS = ReadOnlyArray, ReadOnlyRecord, ReadOnlyField
for _kind in _OURS:
    models.register_model(_kind)(default_manager._handlers[_kind.__base__])
extending.lower_cast(ReadOnlyRecord, types.Record)(lambda context, builder, old, new, it: it)


@functools.cache
def type_for(writable: Any) -> Any:
    """A signature that was written by hand says nothing about writing, and still accepts this."""
    read_only = _copy(writable)
    signatures = [writable]
    if isinstance(writable, types.Array):
        forms = itertools.product((writable.layout, "A"), (False, True))
        signatures = [writable.copy(layout=layout, readonly=flag) for layout, flag in forms]
    for signature in signatures:
        rules.default_type_manager.set_safe_convert(read_only, signature)
    return read_only


def _copy(kind: Any) -> Any:
    if isinstance(kind, types.Record):
        return ReadOnlyRecord(kind)
    if isinstance(kind, types.NestedArray):
        return ReadOnlyField(kind)
    if isinstance(kind, types.Array):
        return ReadOnlyArray(_copy(kind.dtype), kind.ndim, kind.layout, readonly=True)
    return kind


@rewrites.register_rewrite("after-inference")
class _RefuseWrites(rewrites.Rewrite):
    """Numba shows this each typed block of each function. It never rewrites one."""

    def match(self, function: Any, block: Any, kinds: Any, signatures: Any) -> bool:
        for statement in block.body:
            target = _written_by(statement, kinds)
            if isinstance(target, _OURS):
                raise errors.TypingError(f"Cannot modify {target}", loc=statement.loc)
        return False


def _written_by(statement: Any, kinds: Any) -> Any:
    """The type of what a statement writes to, if it writes."""
    if isinstance(statement, (ir.SetAttr, ir.SetItem, ir.StaticSetItem)):
        return kinds[statement.target.name]
    call: Any = getattr(statement, "value", None)
    if getattr(call, "op", "") == "call" and call.args:
        if getattr(kinds[call.func.name], "typing_key", None) in _WRITERS:
            return kinds[call.args[0].name]
    return None
