"""`holders()`: the names that keep GPU memory alive."""

from __future__ import annotations

import gc
import re
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator
from typing import Any

from bridges._insight import sites, tables, weighing
from bridges._insight.records import Holder
from bridges._insight.walk import Walk, frame_locals, own_attributes
from bridges._policy import figures
from bridges._policy.client import clients
from bridges._policy.device_pool import device_pools
from bridges._policy.installed import installed
from bridges._reports import html, text
from bridges._reports.snapshot import grouped

Roots = Iterator[tuple[str, Any]]

STORED_TRACEBACK = "stored traceback"
LAST_ERROR = ("last_exc", "last_value", "last_traceback")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_HISTORY_NAME = re.compile(r"_{1,3}|_\d+|_oh|Out")


class Holders(list[Holder]):
    """A list that shows as a table."""

    def __repr__(self) -> str:
        return text.render(tables.holders(self))

    def _repr_html_(self) -> str:
        return html.render(tables.holders(self))


def holders() -> Holders:
    """What keeps GPU memory alive, largest first: `name`, `nbytes`, `library` and `other_names`.

    Views count as the whole of the memory that they keep. cuDF and PyTorch objects count as the
    size that they report. The result holds no array.
    """
    names: dict[int, dict[str, None]] = {}
    memories: dict[int, weighing.Memory] = {}
    walk = new_walk()

    def search(roots: Roots) -> None:
        for name, array in walk.search(roots):
            if memory := weighing.weigh(array):
                memories.setdefault(memory.key, memory)
                names.setdefault(memory.key, {})[name] = None

    # In this order, so that a name which the user knows wins over one inside a library.
    for roots in (_variables(sys._getframe(1)), _outputs(), stored_tracebacks(), _modules(False)):
        search(roots)
    if nameless := _nameless(memories):  # Garbage and libraries are large, and seldom the answer.
        gc.collect()
        if _nameless(memories):
            search(_modules(True))
        nameless = _nameless(memories)
    found = Holders(nameless)
    for key, memory in memories.items():
        first, *others = names[key]
        found.append(Holder(first, memory.nbytes, memory.library, tuple(others)))
    found.sort(key=lambda holder: (-holder.nbytes, len(holder.name), holder.name))
    return found


def new_walk() -> Walk:
    shell = sites.shell()
    if not shell:
        return Walk()
    return Walk([shell, shell.user_ns, shell.user_ns_hidden, shell.history_manager.output_hist])


def _variables(caller: types.FrameType) -> Roots:
    namespaces = {}
    if shell := sites.shell():
        namespaces[id(shell.user_ns)] = shell.user_ns
    stacks = {**sys._current_frames(), threading.get_ident(): caller}
    for frame in _frames(stacks.pop(threading.get_ident()), *stacks.values()):
        if frame.f_globals.get("__name__") == "__main__" or frame is caller:
            namespaces[id(frame.f_globals)] = frame.f_globals
        if frame.f_code.co_name != "<module>" and (frame is caller or _is_users(frame)):
            prefix = "" if frame is caller else f"{frame.f_code.co_name}(): "
            yield from ((prefix + name, value) for name, value in frame_locals(frame).items())
    main = own_attributes(sys.modules["__main__"])
    hidden = shell.user_ns_hidden if shell else {}
    for namespace in {**namespaces, id(main): main}.values():
        for name, value in list(namespace.items()):
            if not (_HISTORY_NAME.fullmatch(str(name)) and hidden.get(name) is value):
                yield str(name), value


def _frames(*tops: types.FrameType) -> Iterator[types.FrameType]:
    for top in tops:
        frame: types.FrameType | None = top
        while frame is not None:
            yield frame
            frame = frame.f_back


def _is_users(frame: types.FrameType) -> bool:
    return not _is_installed(frame.f_code.co_filename) and sites.is_users(frame)


def _is_installed(filename: str) -> bool:
    return "site-packages" in filename or filename.startswith((_STANDARD_LIBRARY, "<frozen"))


def _outputs() -> Roots:
    if shell := sites.shell():
        history = shell.history_manager.output_hist
        yield from ((f"Out[{number}]", value) for number, value in list(history.items()))
        kept = set(map(id, history.values()))
        yield from ((name, value) for name, value in recent_outputs(shell) if id(value) not in kept)


def recent_outputs(shell: Any) -> list[tuple[str, Any]]:
    """Once the user has assigned one of these names, IPython's two copies of each go apart."""
    places = vars(shell.displayhook), shell.user_ns_hidden
    return [(name, place.get(name)) for name in ("_", "__", "___") for place in places]


def stored_tracebacks() -> Roots:
    stored = [getattr(sys, name, None) for name in LAST_ERROR]
    if shell := sites.shell():
        stored.append(getattr(shell.InteractiveTB, "tb", None))
        stored.append(getattr(shell.last_execution_result, "error_in_exec", None))
    yield from ((STORED_TRACEBACK, thing) for thing in stored if thing is not None)


def _modules(of_libraries: bool) -> Roots:
    for name, module in list(sys.modules.items()):
        variables = own_attributes(module)
        passed_over = name.partition(".")[0] in ("bridges", "IPython", "ipykernel", "sys")
        if not passed_over and module is not sys.modules["__main__"]:
            if _is_installed(str(variables.get("__file__") or "<frozen>")) == of_libraries:
                yield f"{name}.__dict__", dict(variables)


def _nameless(named: dict[int, weighing.Memory]) -> list[Holder]:
    blocks = [b for each in list(device_pools) if each.on_card for b in each.engine.blocks()]
    rest = tuple(figures.record(block) for block in blocks if block.ptr not in named)
    pool, ours = installed.pool, {block.ptr for block in blocks}
    opened = pool.opened() if pool else []
    native = sum(figures.read(each, blocks=False).native_bytes or 0 for each in opened)
    # cuDF's frames and native buffers do not say which memory is theirs, only how much.
    natives = ["cudf", "rmm"] + [name for name, client in clients.items() if client.is_native]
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
