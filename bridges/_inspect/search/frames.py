"""Reading the variables of a frame without disturbing the program, or a debugger."""

from __future__ import annotations

import inspect
import sys
from types import FrameType
from typing import Any


def frame_locals(frame: FrameType) -> dict[str, Any]:
    """A copy of the frame's variables.

    Before Python 3.13, asking for them fills a dict that stays on the frame. That would undo what
    was typed at a debugger's prompt, and would keep an array alive past a later `del`.
    """
    if sys.version_info >= (3, 13) or not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    at_a_prompt = [(namespace, dict(namespace)) for namespace in _namespaces_of_prompts()]
    left = frame.f_locals
    for namespace, contents in at_a_prompt:
        if namespace is left:
            left.clear()
            left.update(contents)
    copy, code = dict(left), frame.f_code
    unshared: dict[str, Any] = {}
    # A tracer writes the dict back into the variables, so there a missing name would be deleted.
    # The frame has one reference to the dict, and any further one is the program's.
    if frame.f_trace is None and sys.getrefcount(left) <= sys.getrefcount(unshared) + 1:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            left.pop(name, None)
    return copy


def _namespaces_of_prompts() -> list[dict[str, Any]]:
    """A debugger runs what is typed at its prompt in the dict of the frame that it shows."""
    frame: FrameType | None = sys._getframe()
    found = []
    while frame is not None:
        if frame.f_code.co_name == "<module>" and frame.f_locals is not frame.f_globals:
            found.append(frame.f_locals)
        frame = frame.f_back
    return found
