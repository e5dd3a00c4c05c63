"""`holders()`."""

import collections
import dataclasses
import sys
import types
from dataclasses import astuple

import numpy as np
import pytest

import bridges
from tests.support import MIB, NUMBA, allocate


@pytest.fixture(autouse=True)
def _installed():
    bridges.install("cupy")


@dataclasses.dataclass
class Model:
    weights: object


@dataclasses.dataclass(slots=True)
class Slotted:
    weights: object


class Touchy:
    def __getattribute__(self, name):
        raise AssertionError("holders() ran the user's code")


def test_variables_entries_and_attributes_largest_first():
    plain = allocate("numba", 9 * MIB)
    nested = {"runs": [None, (allocate("cupy", 8 * MIB),)]}
    model, slotted = Model(allocate("cupy", 7 * MIB)), Slotted(allocate("numba", 6 * MIB))
    queue, buffer = collections.deque([allocate("cupy", 5 * MIB)]), allocate("rmm", 4 * MIB)
    touchy = Touchy()
    touchy.inside = allocate("cupy", 3 * MIB)
    found = bridges.holders()
    assert [astuple(holder)[:3] for holder in found] == [
        ("plain", 9 * MIB, NUMBA),
        ("nested['runs'][1][0]", 8 * MIB, "cupy"),
        ("model.weights", 7 * MIB, "cupy"),
        ("slotted.weights", 6 * MIB, NUMBA),
        ("queue[0]", 5 * MIB, "cupy"),
        ("buffer", 4 * MIB, "rmm"),
        ("touchy.inside", 3 * MIB, "cupy"),
    ]
    del plain, nested, model, slotted, queue, buffer
    assert bridges.snapshot().live_bytes == 3 * MIB, "holders() or its result kept something alive"


def test_views_count_once_as_the_whole_of_what_they_keep():
    piece = allocate("numba", MIB)[:10]
    across = [bridges.to_numba(bridges.to_cupy(piece)[:5])]
    (holder,) = bridges.holders()
    assert (holder.name, holder.nbytes, holder.other_names) == ("piece", MIB, ("across[0]",))
    del across


def test_many_entries_of_one_container():
    arrays = [[allocate("cupy", nbytes)] for nbytes in range(1, 301)]
    found = bridges.holders()
    assert [holder.name for holder in found] == [f"arrays[{i}][0]" for i in reversed(range(300))]
    assert "288 more hold" in str(found) and len(arrays) == 300


def test_a_stored_traceback_a_closure_a_caller_and_a_module(monkeypatch):
    def fail():
        scratch = allocate("cupy", 4 * MIB)
        raise ValueError(scratch.size)

    def closure(captured):
        return lambda: captured

    def look():
        return [holder.name for holder in bridges.holders()]

    try:
        fail()
    except ValueError as error:
        monkeypatch.setattr(sys, "last_value", error, raising=False)
    function = closure(allocate("cupy", 3 * MIB))
    monkeypatch.setitem(sys.modules, "caches", types.ModuleType("caches"))
    sys.modules["caches"].table = {7: allocate("cupy", 2 * MIB)}
    assert look() == [
        "stored traceback -> fail(): scratch",
        f"{sys._getframe().f_code.co_name}(): function.__closure__[0].cell_contents",
        "caches.table[7]",
    ]
    del function


def test_memory_with_no_name_is_still_listed():
    ptr = bridges.memory.malloc(MIB)
    assert [(h.nbytes, "no name" in h.name) for h in bridges.holders()] == [(MIB, True)]
    bridges.memory.free(ptr)
    assert str(bridges.holders()) == "Nothing holds GPU memory"


def test_long_keys_long_chains_odd_classes_and_garbage():
    class Unhashable(type):
        def __eq__(cls, other):
            return cls is other

    odd, chain = [Unhashable("Odd", (), {})()], [allocate("cupy", MIB)]
    layers = {"encoder.layers.0.self_attention.weight": allocate("cupy", 2 * MIB)}
    for _ in range(500):
        chain = [chain]
    garbage = [allocate("cupy", 3 * MIB)]
    garbage.append(garbage)
    del garbage
    first, second = (holder.name for holder in bridges.holders())
    assert first == f"layers[{next(iter(layers))!r}]" and odd
    assert second.startswith("chain[0][0]") and len(second) < 240


@pytest.mark.parametrize("name", ["cupy", "rmm"])
def test_rmms_memory_with_no_name_is_not_nothing(name):
    bridges.install(name)
    hidden = np.empty(1, object)  # the collector does not see into these
    hidden[0] = allocate("rmm", MIB)
    assert [astuple(holder)[:2] for holder in bridges.holders()] == [
        ("(no name, not attributed)", MIB)
    ]
