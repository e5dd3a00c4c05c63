"""No interrupt may skip the end of a `with`, or the handlers of a `try`.

From 3.12 on, Python leaves the jump at the end of some loops out of the block around them. In 3.13
and 3.14, an interrupt at that jump skips the block's clean-up, so a lock stays taken
(python/cpython#130279). A loop that is reported here must move into a function of its own.
"""

import ast
import dis
import sys
import types
from pathlib import Path

import pytest

import bridges

pytestmark = [
    pytest.mark.fake,
    pytest.mark.skipif(sys.version_info < (3, 12), reason="Python 3.11 leaves no jump out"),
]


def functions_in(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType) and constant.co_name != "<genexpr>":
            yield from functions_in(constant)


def lines_of_jumps_left_out(code):
    bytecode = dis.Bytecode(code)
    covered = {at for entry in bytecode.exception_entries for at in range(entry.start, entry.end)}
    jumps = [step for step in bytecode if step.opname == "JUMP_BACKWARD"]
    return {j.positions.lineno for j in jumps if j.argval in covered and j.offset not in covered}


def cleans_up(node):
    if isinstance(node, ast.With):
        return any("suppress(" not in ast.unparse(item) for item in node.items)
    return isinstance(node, ast.Try)


def unsafe_lines(source):
    blocks = [node for node in ast.walk(ast.parse(source)) if cleans_up(node)]
    inside = {n for b in blocks for n in range(b.body[0].lineno, b.body[-1].end_lineno + 1)}
    functions = functions_in(compile(source, "", "exec"))
    return sorted(inside & {line for code in functions for line in lines_of_jumps_left_out(code)})


def test_the_search_finds_such_a_loop():
    source = """
def work(lock, items):
    with lock:
        for item in items:
            if item:
                print(item)
"""
    assert unsafe_lines(source)
    assert not unsafe_lines(source.replace("with lock", "if lock"))


def test_no_loop_lets_an_interrupt_skip_a_clean_up():
    files = Path(bridges.__file__).parent.rglob("*.py")
    assert {str(path): lines for path in files if (lines := unsafe_lines(path.read_text()))} == {}
