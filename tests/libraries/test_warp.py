"""Warp's arrays come from the pool, and are as safe there as under Warp's own allocator."""

import pytest

from tests.support import POOLS, script

pytestmark = pytest.mark.warp
START = """
        import bridges, cupy, pytest
        import warp as wp
        from tests.support import MIB, address, allocate
        new = lambda nbytes: wp.empty(nbytes, dtype=wp.uint8)
"""


@pytest.mark.parametrize("name", POOLS)
def test_its_arrays_are_blocks_with_names(name):
    script(f"""{START}
        bridges.install({name!r})
        particles = new(3 * MIB)
        assert [(b.library, b.nbytes) for b in bridges.snapshot().blocks] == [("warp", 3 * MIB)]
        assert [(h.name, h.library) for h in bridges.holders()] == [("particles", "warp")]
        assert bridges.snapshot().libraries["warp"].shared
        bridges.uninstall()
        later = new(MIB)
        del particles
        assert not bridges.holders()[1:] and bridges.holders()[0].name == "later"
    """)


def test_cupy_reuses_what_it_frees_and_its_error_is_its_own():
    script(f"""{START}
        bridges.install(limit="200MiB")
        new(150 * MIB)
        kept = allocate("cupy", 150 * MIB)
        with pytest.raises(RuntimeError, match="for warp") as caught:
            new(150 * MIB)
        assert isinstance(caught.value, bridges.OutOfMemoryError)
    """)


def test_an_allocator_of_the_users_stands():
    script(f"""{START}
        class Counting:
            def allocate(self, nbytes):
                self.kept = allocate("cupy", nbytes)
                return address(self.kept)
            def deallocate(self, ptr, nbytes):
                pass
        bridges.install()
        wp.set_cuda_allocator(Counting())
        array = new(MIB)
        assert [block.library for block in bridges.snapshot().blocks] == ["cupy"]
    """)


@pytest.mark.fake
@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_block_is_not_reused_under_a_kernel_on_another_of_its_streams(name, non_blocking):
    script(f"""{START}
        bridges.install({name!r})
        streams = [wp.Stream(cuda_stream=fake.new_stream({non_blocking})) for _ in range(3)]
        for step in range(300):
            with wp.ScopedStream(streams[step % 3]):
                array = new(MIB)
                assert not fake.races(array.ptr, MIB, streams[step % 3].cuda_stream)
                array.zero_()
                del array
            if step % 7 == 0:
                other = allocate("cupy", MIB)
                assert not fake.races(address(other), MIB, 0)
        assert not fake.misuses
    """)


@pytest.mark.fake
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_graph_keeps_what_is_dropped_in_its_capture_and_owns_what_is_made_there(non_blocking):
    script(f"""{START}
        bridges.install()
        wp.get_device().stream = wp.Stream(cuda_stream=fake.new_stream({non_blocking}))
        before = new(MIB)
        ptr = before.ptr
        with wp.ScopedCapture() as capture:
            before.zero_()
            del before
            inside = new(2 * MIB)
        bridges.trim()
        assert (bridges.snapshot().live_bytes, bridges.snapshot().held_bytes) == (0, MIB)
        assert ptr not in [new(MIB).ptr for _ in range(5)]
        del inside
        fake.cuGraphDestroy(capture.graph)
        bridges.trim()
        assert not bridges.snapshot().held_bytes and not fake.misuses
    """)


@pytest.mark.fake
def test_an_array_may_outlive_the_stream_that_it_was_made_on():
    script(f"""{START}
        bridges.install()
        wp.get_device()
        with wp.ScopedStream(wp.Stream(cuda_stream=(handle := fake.new_stream(True)))):
            array = new(MIB)
        fake.cuStreamDestroy(handle)
        del array
        bridges.trim()
        assert not fake.misuses and not bridges.snapshot().reserved_bytes
    """)


@pytest.mark.fake
def test_a_version_with_no_hook_is_left_alone():
    script(f"""{START}
        del wp.set_cuda_allocator
        bridges.install()
        array, now = new(MIB), bridges.snapshot()
        assert not now.blocks and "1.13" in now.libraries["warp"].reason
    """)


@pytest.mark.gpu
def test_values_are_right_across_streams_and_in_a_graph():
    script(f"""{START}
        bridges.install()
        streams, kept = [wp.Stream(wp.get_device()) for _ in range(3)], []
        for step in range(300):
            with wp.ScopedStream(streams[step % 3], sync_enter=False):
                source = wp.full(4 * MIB, step, dtype=wp.int32)
                kept.append(wp.clone(source[-1000:]))
                del source
        wp.synchronize()
        assert [set(each.numpy()) for each in kept] == [{{step}} for step in range(300)]

        source, out = wp.full(MIB, 7, dtype=wp.int32), wp.zeros(MIB, dtype=wp.int32)
        with wp.ScopedCapture() as capture:
            wp.copy(out, wp.clone(source))
            del source
        others = [cupy.full(MIB, 9, "int32") for _ in range(8)]
        wp.capture_launch(capture.graph)
        assert set(out.numpy()) == {{7}}
    """)
