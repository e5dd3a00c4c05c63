"""What becomes of guarded arrays when `cuda.close()` resets the device."""

import pytest

from tests.support import script


def test_the_program_goes_on_after_a_reset_of_the_device():
    script("""
        import bridges
        from numba import cuda
        bridges.install(check=True)
        old, _ = cuda.device_array(10), cuda.device_array(10).size
        cuda.close()
        new = cuda.device_array(10)
        del old
        bridges.check()
    """)


@pytest.mark.parametrize(
    "end",
    [
        "bridges.install(check=False); cuda.close()",
        "bridges.install('direct'); cuda.close()",
        # Numba's own manager cannot be used after a reset, so there has to be a pool again.
        "bridges.uninstall(); cuda.close(); bridges.install('direct')",
    ],
)
def test_a_guarded_array_that_outlives_checking_and_a_reset_harms_no_new_one(end):
    script(f"""
        import bridges
        from numba import cuda
        from tests.support import MIB, allocate, contents, fill
        bridges.install("cupy", check=True)
        old = [allocate("numba", MIB) for _ in range(4)]
        {end}
        cuda.current_context()
        new = [allocate("numba", 2 * MIB) for _ in range(16)]
        for array in new:
            fill(array, 1, 2 * MIB)
        del old
        bridges.check()
        assert all(contents(array, 2 * MIB) == {{1}} for array in new)
    """)


def test_guarded_memory_that_outlives_a_reset_goes_back_with_its_array():
    script("""
        import bridges
        from numba import cuda
        from tests.support import MIB, allocate
        bridges.install("driver", check=True)
        old = allocate("numba", 64 * MIB)
        cuda.close()
        cuda.current_context()
        bridges.check()
        del old
        bridges.trim()
        assert bridges.snapshot().reserved_bytes == 0
    """)
