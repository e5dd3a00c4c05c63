"""`holders()`."""

import collections
import dataclasses
import sys
import types
from dataclasses import astuple

import numpy as np
import pytest

import bridges
from tests.support import MIB, NUMBA, allocate, script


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
    assert "arrays | 44.1 KiB |    300" in str(found) and len(arrays) == 300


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


def test_the_printed_report_leads_with_the_largest_container():
    bridges.install("cupy")
    state = {"cache": {f"key.{n}[": allocate("cupy", MIB) for n in range(200)}}
    single = allocate("cupy", 100 * MIB)
    found = bridges.holders()
    assert (found[0].name, found[0].nbytes, len(found)) == ("single", single.nbytes, 201)
    first, second = (row.split("|") for row in str(found).splitlines()[3:5])
    assert [cell.strip() for cell in first[:3]] == ["state['cache']", "200.0 MiB", "200"]
    assert second[0].strip() == "single" and len(state["cache"]) == 200


@pytest.mark.parametrize("name", ["cupy", "rmm", "torch", "driver"])
def test_arrays_from_before_install_count_once(name):
    arrays = [allocate(library, 4 * MIB) for library in ("cupy", "numba", "torch")]
    bridges.install(name)
    assert sum(holder.nbytes for holder in bridges.holders()) == 4 * MIB * len(arrays)


def test_at_a_debuggers_prompt_no_variable_changes():
    printed = script("""
        import io, pdb, sys, bridges, cupy
        bridges.install()

        def work():
            array, number = cupy.ndarray(1000, "u1"), 1
            typed = "number = 2\\nprint(bridges.holders()[0].name, number)\\ncontinue\\n"
            pdb.Pdb(stdin=io.StringIO(typed), stdout=sys.stdout, readrc=False).set_trace()
            print(array.size, number)
            seen = locals()
            bridges.holders()
            print(seen["number"])

        work()
    """)
    assert "work(): array 2" in printed and printed.split()[-3:] == ["1000", "2", "2"]


@pytest.mark.gpu
def test_losses_are_named_with_their_graphs_and_a_model_with_its_gradients():
    script("""
        import bridges, torch
        from torch.utils.checkpoint import checkpoint
        bridges.install()
        MIB, calls = 1 << 20, []
        model = torch.nn.Linear(1024, 1024, bias=False).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        batch = lambda: torch.ones(16 * 1024, 1024, device="cuda")
        model(batch()).sum().backward()
        optimizer.step()
        losses = [model(batch()).exp().sum() for _ in range(4)]
        rows = model.weight.detach()[:10]

        class Keeping(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x * 2)
                ctx.extra = x * 3
                return x.sum()

        custom = Keeping.apply(model.weight)
        later = checkpoint(lambda x: calls.append(1) or x.exp().sum(), rows * model.weight[:10],
                           use_reentrant=False)
        found = bridges.holders()
        rows_shown = [[cell.strip() for cell in row.split("|")] for row in str(found).splitlines()]
        sizes = {row[0].split(".")[0].split(",")[0]: row[1] for row in rows_shown[3:]}
        expected = {"losses": 512, "optimizer": 8, "custom": 8, "rows": 4, "model": 4}
        assert all(sizes[name] == f"{n}.0 MiB" for name, n in expected.items()), found
        assert rows_shown[3][0] == "losses, with autograd graphs" and calls == [1]
        assert "__name__" not in repr(list(found))
        sum(losses).backward()
        assert sum(h.nbytes for h in bridges.holders() if h.name.startswith("losses")) < MIB
    """)


@pytest.mark.gpu
def test_jax_arrays_are_named():
    script("""
        import bridges, jax.numpy as jnp
        bridges.install()
        parameters = {"weights": jnp.ones(1 << 20, "f4"), "deleted": jnp.ones(8)}
        parameters["deleted"].delete()
        (holder,) = bridges.holders()
        assert (holder.name, holder.library) == ("parameters['weights']", "jax"), holder
        assert holder.nbytes == 4 << 20
    """)


def test_an_object_with_several_attributes_is_the_parent_of_each():
    class Box:
        pass

    bridges.install("cupy")
    box = Box()
    box.near, box.far = [allocate("cupy", 16)], [[[allocate("cupy", 8)]]]
    assert [holder.name for holder in bridges.holders()] == ["box.near[0]", "box.far[0][0][0]"]


def test_slices_of_memory_from_elsewhere_count_once():
    block = bridges.current_pool().allocate(8 * MIB)
    whole = bridges.device_array_from_ptr(block.ptr, 8 * MIB, np.uint8)
    slices = [whole[start:] for start in range(1, 5)]
    assert sum(holder.nbytes for holder in bridges.holders()) == 8 * MIB and slices
    block.release()


def test_each_container_of_an_object_has_a_row():
    trainer = types.SimpleNamespace(big=allocate("cupy", 2 * MIB))
    trainer.cache = {key: allocate("cupy", MIB) for key in range(5)}
    rows = [row.split("|")[0].strip() for row in str(bridges.holders()).splitlines()[3:5]]
    assert rows == ["trainer.cache", "trainer.big"]


def test_a_compiled_kernel_is_named_plainly():
    script("""
        import bridges, numpy as np
        from numba import cuda
        bridges.install()
        table = cuda.device_array(1000, np.uint8)
        @cuda.jit
        def look_up(out):
            out[0] = table[0]
        look_up.compile("(u1[::1],)")
        del table
        (holder,) = bridges.holders()
        assert holder.name.startswith("look_up (a compiled kernel"), holder
    """)


@pytest.mark.gpu
def test_all_that_jitted_functions_keep_is_named():
    script(
        """
        import bridges, jax, jax.numpy as jnp
        bridges.install()
        def make(weights):
            return jax.jit(lambda x: x + weights.sum())
        enclosing, table = make(jnp.ones(1 << 22)), jnp.ones(1 << 23)
        @jax.jit
        def look_up(x):
            return table[x]
        enclosing(1.0), look_up(1)
        del table
        found = {holder.name: holder.nbytes for holder in bridges.holders()}
        live = {array.unsafe_buffer_pointer(): array.nbytes for array in jax.live_arrays()}
        assert sum(holder.nbytes for holder in bridges.holders()) == sum(live.values()), found
        assert any(name.startswith("enclosing (a jitted function") for name in found), found
        assert any("function look_up at" in name for name in found), found
        """,
        TF_CPP_MIN_LOG_LEVEL="3",
    )
