"""Where a search begins: variables, IPython's outputs, stored tracebacks and modules."""

from __future__ import annotations

import re
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator
from typing import Any

from bridges._base import sites
from bridges._inspect.search.frames import frame_locals
from bridges._inspect.search.walk import Walk, own_attributes

Roots = Iterator[tuple[str, Any]]

STORED_TRACEBACK = "stored traceback"
LAST_ERROR = ("last_exc", "last_value", "last_traceback")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_HISTORY_NAME = re.compile(r"_{1,3}|_\d+|_oh|Out")


def new_walk() -> Walk:
    shell = sites.shell()
    if not shell:
        return Walk()
    outputs = shell.displayhook, shell.user_ns_hidden, shell.history_manager.output_hist
    return Walk([shell, shell.user_ns, *outputs])


def variables(caller: types.FrameType) -> Roots:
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


def outputs() -> Roots:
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


def modules(of_libraries: bool) -> Roots:
    for name, module in list(sys.modules.items()):
        variables = own_attributes(module)
        passed_over = name.partition(".")[0] in ("bridges", "IPython", "ipykernel", "sys")
        if not passed_over and module is not sys.modules["__main__"]:
            if _is_installed(str(variables.get("__file__") or "<frozen>")) == of_libraries:
                yield f"{name}.__dict__", dict(variables)
