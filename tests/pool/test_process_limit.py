"""`process_limit` caps the pool, PyTorch's tensors and JAX's arrays together."""

import pytest

import bridges
from tests.support import POOLS, script

START = """
        import bridges, cupy, pytest, rmm, time, torch
        from tests.support import MIB, allocate
        def is_refused(library, mebibytes):
            try:
                allocate(library, mebibytes * MIB)
            except (MemoryError, torch.cuda.OutOfMemoryError) as error:
                assert isinstance(error, torch.cuda.OutOfMemoryError) == (library == "torch")
                return True
            return False
        def soon(condition):
            return any(condition() or time.sleep(0.01) for _ in range(2000))
"""


@pytest.mark.parametrize("name", ["auto", *POOLS])
def test_whichever_library_asks_is_refused(name):
    script(
        f"""{START}
        rmm.set_logging_level(rmm.level_enum.off)
        bridges.install({name!r}, process_limit="512 MiB")
        for holder in ("torch", "cupy", "numba", "rmm"):
            kept = allocate(holder, 300 * MIB)
            for asker in ("torch", "cupy", "numba", "rmm"):
                assert is_refused(asker, 300), (holder, asker)
            del kept
            bridges.trim()
        """
    )


@pytest.mark.parametrize("name", ["auto", "cupy", "direct"])
@pytest.mark.parametrize("order", [("numba", "torch", "numba"), ("torch", "cupy")])
def test_what_one_frees_the_next_may_have(name, order):
    script(f"""{START}
        bridges.install({name!r}, process_limit="512MiB")
        torch.cuda.init()
        assert not any(is_refused(library, 300) for library in {order})
    """)


def test_the_error_names_the_cap_and_limit_still_leaves_tensors_out():
    script(f"""{START}
        bridges.install(process_limit="512MiB", limit="128MiB")
        tensor = allocate("torch", 450 * MIB)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="process_limit.* of 512") as it:
            allocate("cupy", 100 * MIB)
        assert it.value.cause == "limit"
        del tensor
        assert not is_refused("cupy", 100) and is_refused("cupy", 200)
    """)


def test_it_can_be_set_late_changed_and_taken_off_and_the_users_fraction_stands():
    script(f"""{START}
        get = lambda: torch._C._cuda_getMemoryFraction(0)
        tensor = allocate("torch", 100 * MIB)
        card = bridges.snapshot().card_total_bytes
        bridges.install(process_limit="256MiB")
        assert is_refused("torch", 200) and get() == 1
        assert bridges.snapshot().source == "torch"
        bridges.install(process_limit="512MiB")
        assert not is_refused("torch", 200)
        torch.cuda.set_per_process_memory_fraction(1.0)
        assert is_refused("torch", 500)
        torch.cuda.set_per_process_memory_fraction(700 * MIB / card)
        assert is_refused("torch", 500) and get() == 700 * MIB / card
        bridges.uninstall()
        assert not is_refused("torch", 500) and is_refused("torch", 650)
    """)


@pytest.mark.parametrize("name", ["auto", "cupy", "driver"])
def test_jaxs_memory_counts(name):
    script(f"""{START}
        import jax
        bridges.install({name!r}, process_limit="512MiB")
        torch.cuda.init()
        array = allocate("jax", 300 * MIB)
        assert is_refused("cupy", 300)
        assert soon(lambda: is_refused("torch", 300) or torch.cuda.empty_cache())
        del array
        assert not is_refused("cupy", 300)
        bridges.trim()
        assert not is_refused("torch", 300)
    """)


def test_what_jax_has_freed_goes_back_for_a_tensor():
    script(f"""{START}
        import jax
        bridges.install(process_limit="512MiB")
        torch.cuda.init()
        allocate("jax", 300 * MIB)
        assert soon(lambda: not is_refused("torch", 450))
        idle = lambda: [part for part in bridges.snapshot().card if "driver's pool" in part.name]
        assert soon(lambda: not idle())
    """)


@pytest.mark.parametrize(("size", "message"), [(0, "no allocation"), (8000, "ambiguous")])
def test_a_bad_size_is_refused(size, message):
    with pytest.raises(ValueError, match=f"process_limit.*{message}"):
        bridges.install(process_limit=size)
