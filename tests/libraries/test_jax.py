"""JAX takes only what it uses, and a setting of the user's always wins."""

import pytest

from tests.support import script

ALLOCATOR, PREALLOCATE = "XLA_PYTHON_CLIENT_ALLOCATOR", "XLA_PYTHON_CLIENT_PREALLOCATE"
OURS = {"allocator": "cuda_async", "preallocate": False}


@pytest.mark.fake
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, OURS),
        ({PREALLOCATE: "false"}, OURS),
        ({PREALLOCATE: "true"}, {"allocator": "default", "preallocate": True}),
        ({ALLOCATOR: "platform"}, {"allocator": "platform", "preallocate": False}),
        ({ALLOCATOR: "default"}, {"allocator": "default", "preallocate": False}),
        ({"XLA_CLIENT_MEM_FRACTION": ".5"}, {"allocator": "default", "memory_fraction": 0.5}),
        ({"XLA_FLAGS": "--xla_gpu_memory_fraction_policy=0.2-0.5"}, {"allocator": "default"}),
        ({"XLA_FLAGS": "--xla_gpu_autotune_level=0"}, OURS),
    ],
)
@pytest.mark.parametrize(
    "steps", ["import jax; bridges.install()", "bridges.install(); import jax"]
)
def test_its_backend_starts_with_our_settings_unless_the_user_has_others(steps, settings, options):
    script(f"""
        import os, bridges
        {steps}
        for name, value in {settings}.items():
            os.environ.setdefault(name, value)
        assert jax.devices() == {options}
        assert {{name for name in os.environ if name.startswith("XLA")}} == set({settings})
    """)


@pytest.mark.fake
@pytest.mark.parametrize(("policy", "allocator"), [("0.75+", "cuda_async"), ("0.2+", "default")])
def test_a_fraction_policy_is_the_users_unless_it_is_jaxs_default(policy, allocator):
    script(f"""
        import bridges, jax
        bridges.install()
        assert jax.devices(memory_fraction_policy={policy!r})["allocator"] == {allocator!r}
    """)


@pytest.mark.fake
@pytest.mark.parametrize("steps", ["bridges.uninstall()", "bridges.install(libraries=['cupy'])"])
def test_it_is_left_alone_without_a_pool_or_when_it_is_left_out(steps):
    script(f"""
        import bridges, jax
        bridges.install()
        {steps}
        assert jax.devices() == {{"allocator": "default"}}
    """)


@pytest.mark.fake
def test_the_drivers_pool_goes_on_keeping_memory_after_jax_has_started():
    script("""
        import bridges, jax
        bridges.install("driver").snapshot()
        jax.devices()
        assert fake.thresholds[1] > 1 << 60 and bridges.snapshot().libraries["jax"].shared
    """)


def test_a_backend_that_has_started_already_is_named_with_the_remedy():
    script(
        """
        import pytest, bridges, jax
        jax.devices()
        bridges.install()
        assert "before JAX's first operation" in str(bridges.snapshot())
        with pytest.raises(RuntimeError, match="started before install"):
            bridges.install(libraries=["JAX"])
        """,
        XLA_CLIENT_MEM_FRACTION=".01",
    )


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize(("name", "most"), [("auto", 2.25), ("direct", 1.25), ("driver", 1.25)])
def test_it_neither_preallocates_nor_hoards_and_its_arrays_convert(name, most):
    script(f"""
        import time, jax, jax.numpy as jnp, bridges
        from numba import cuda
        from tests.support import GIB, allocate, fill
        bridges.install({name!r})
        SIZE = 2 * GIB  # JAX cannot use what we hold, and this is past the hold limit.
        x = jnp.arange(12.0).reshape(3, 4)
        assert bridges.to_cupy(x).sum() == 66 == bridges.to_numba(x).copy_to_host().sum()
        jnp.ones(8, jnp.uint8).block_until_ready()
        free = lambda: bridges.snapshot().card_free_bytes
        at_first, least = free(), free()
        for library in ("jax", "numba", "cupy") * 2:
            if library == "jax":
                array = jnp.ones(SIZE // 4).block_until_ready()
            else:
                fill(array := allocate(library, SIZE), 1, SIZE)
            least = min(least, free())
            del array
        assert SIZE // 2 < at_first - least < {most} * SIZE, (at_first - least) / SIZE
        assert at_first > 0.9 * bridges.snapshot().card_total_bytes
        assert bridges.snapshot().libraries["jax"].shared == {name == "driver"}
        jnp.ones(GIB, jnp.uint8).block_until_ready()
        time.sleep(0.1)  # JAX lets go of an operation's result in a thread of its own.
        bridges.trim()
        assert free() > at_first - GIB // 4
    """)


@pytest.mark.fake
def test_the_drivers_pool_as_a_standby_neither_keeps_nor_counts_jaxs_memory():
    script("""
        import bridges, jax, torch
        from bridges._cuda.memory import StreamOrderedPool
        from tests.support import MIB, allocate
        bridges.install("torch", limit="500MiB")
        jax.devices()
        with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
            allocate("numba", MIB)
        assert max(fake.thresholds.values()) == bridges.snapshot().card_total_bytes // 5
        StreamOrderedPool(0, default=True).allocate(600 * MIB, 0)  # This is what JAX does.
        array = allocate("numba", MIB)
        assert bridges.snapshot().live_bytes == MIB
    """)


@pytest.mark.parametrize("name", ["auto", "cupy", "rmm", "direct"])
def test_a_step_keeps_its_memory_across_a_wait_and_a_limit_is_reported(name):
    script(f"""
        import bridges, jax
        from bridges._cuda.memory import StreamOrderedPool
        from tests.support import MIB, allocate
        bridges.install({name!r})
        allocate("jax", 64 * MIB)
        card = bridges.snapshot().card_total_bytes
        assert StreamOrderedPool(0, default=True).read("RELEASE_THRESHOLD") == card // 5
        device = jax.devices().device if fake else jax.devices()[0]
        assert device.memory_stats()["bytes_limit"] == int(0.75 * card)
    """)


@pytest.mark.fake
def test_a_wish_for_managed_memory_wins():
    script(
        """
        import bridges, jax
        bridges.install()
        assert jax.devices() == {"allocator": "default"}
        """,
        TF_FORCE_UNIFIED_MEMORY="1",
    )


@pytest.mark.fake
def test_a_backend_that_jax_has_dropped_is_not_kept_alive():
    script("""
        import bridges, gc, jax, weakref
        bridges.install()
        device = weakref.ref(jax.devices().device)
        jax._src.xla_bridge._backends.clear()
        gc.collect()
        assert device() is None
    """)
