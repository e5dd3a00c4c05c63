"""`holders()`: the names that keep GPU memory alive."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from typing import Any

from bridges._inspect import tables
from bridges._inspect.records import Holder
from bridges._inspect.search import roots, weighing
from bridges._inspect.search.findings import Findings
from bridges._pool import figures
from bridges._pool.device import device_pools
from bridges._pool.installed import installed
from bridges._pool.library import registry
from bridges._reports import html, text
from bridges._reports.snapshot import grouped

_IN_JAX = "(kept by JAX for a jitted function, until jax.clear_caches())"


class Holders(list[Holder]):
    """A list that shows as a table."""

    def __repr__(self) -> str:
        return text.render(tables.holders(self))

    def _repr_html_(self) -> str:
        return html.render(tables.holders(self))


def holders() -> Holders:
    """What keeps GPU memory alive, largest first: `name`, `nbytes`, `library` and `other_names`.

    A view counts as the whole of the memory that it keeps, and shared memory counts once. The
    result holds no array.
    """
    findings = Findings()
    memories, names = findings.memories, findings.names
    # In this order, a name that the user knows wins over one inside a library.
    variables = roots.variables(sys._getframe(1))
    for beginnings in (variables, roots.outputs(), roots.stored_tracebacks(), roots.modules(False)):
        findings.search(beginnings)
    findings.search_graphs()
    nameless = _nameless(memories)
    if nameless or findings.unnamed(_listed_by_libraries()):
        gc.collect()  # Garbage and libraries are large, and seldom the answer.
        if _nameless(memories) or findings.unnamed(_listed_by_libraries()):
            findings.search(roots.modules(True))
        findings.search((_IN_JAX, array) for array in findings.unnamed(_listed_by_libraries()))
        nameless = _nameless(memories)
    found, frames = Holders(nameless), Counter[tuple[str, ...]]()
    for key, memory in memories.items():
        first, *others = names[key]
        if memory.library == "cudf":  # The columns that go by the same names make one record.
            frames[first, *others] += memory.nbytes
        else:
            found.append(Holder(first, memory.nbytes, memory.library, tuple(others)))
    found += [Holder(each[0], nbytes, "cudf", each[1:]) for each, nbytes in frames.items()]
    found.sort(key=lambda holder: (-holder.nbytes, len(holder.name), holder.name))
    return found


def _listed_by_libraries() -> list[Any]:
    return [array for library in tuple(registry.values()) for array in library.live_arrays()]


def _nameless(named: dict[int, weighing.Memory]) -> list[Holder]:
    blocks = [b for each in device_pools if each.on_card for b in each.blocks()]
    rest = tuple(figures.record(block) for block in blocks if block.ptr not in named)
    pool, ours = installed.pool, {block.ptr for block in blocks}
    opened = pool.opened() if pool else []
    native = sum(figures.read(each, blocks=False).native_bytes or 0 for each in opened)
    # What these allocate natively is known only as one total.
    natives = ["cudf", "rmm"] + [name for name, library in registry.items() if library.is_native]
    # So too for CuPy's arrays from before `install()`, where its own pool is a source.
    natives += {source.name for each in opened for source in each.supply.sources()} & {"cupy"}
    claimed = sum(m.nbytes for m in named.values() if m.library in natives and m.key not in ours)
    left = sum(block.nbytes for block in rest) + native - claimed
    found = []
    for group in grouped(rest):
        if group.library != "rmm" and group.nbytes <= left:
            where = f" from {group.line}" if group.line else ""
            name = f"({group.blocks:,} block(s){where} with no name)"
            found.append(Holder(name, group.nbytes, group.library))
            left -= group.nbytes
    return found + [Holder("(no name, not attributed)", left, "native")] * (left > 0)
