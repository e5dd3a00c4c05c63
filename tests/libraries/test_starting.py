"""`install()` does not start CUDA, and still fails at once where CUDA could not start."""

import pytest

from tests.support import POOLS, script

QUIET = {"PYTHONWARNINGS": "ignore::DeprecationWarning"}  # Python warns of a fork beside threads.
IN_A_CHILD = """
    import os, traceback, pytest

    def in_a_child(work):
        if not (child := os.fork()):
            try:
                work()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.parametrize("name", ["auto", *POOLS])
def test_workers_forked_after_install_have_pools_of_their_own(name):
    script(
        IN_A_CHILD
        + f"""
    import bridges, cupy, rmm
    from numba import cuda
    from tests.support import MIB, allocate
    bridges.install({name!r}, limit="50%", release_after=5)
    bridges.trim()

    def work():
        arrays = [allocate(library, MIB) for library in ("rmm", "cupy", "numba", "rmm")]
        assert bridges.snapshot().live_bytes == 4 * MIB

    in_a_child(work)
    in_a_child(work)
    work()
    """,
        **QUIET,
    )


def test_the_visible_devices_may_be_set_after_install():
    script("""
        import os, pytest, bridges, cupy, rmm
        bridges.install()
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        with pytest.raises(RuntimeError, match="sees no GPU"):
            bridges.snapshot()
    """)


@pytest.mark.parametrize("visible", ["", "-1", "2"])
def test_a_list_that_hides_every_gpu_is_an_error_at_once(visible):
    script(
        """
        import pytest, bridges
        with pytest.raises(RuntimeError, match="sees no GPU.*CUDA_VISIBLE_DEVICES"):
            bridges.install()
        assert bridges.current_pool() is None
        """,
        CUDA_VISIBLE_DEVICES=visible,
    )


@pytest.mark.parametrize("by", ["driver.cuInit(0)", "import bridges; bridges.snapshot()"])
def test_in_a_child_forked_after_cuda_started_it_is_an_error_at_once(by):
    script(
        IN_A_CHILD
        + f"""
    from cuda.bindings import driver
    {by}

    def work():
        import bridges
        with pytest.raises(RuntimeError, match="fork.*spawn"):
            bridges.install()

    in_a_child(work)
    """,
        **QUIET,
    )
