"""The contract that every pool keeps, on the fake driver or on a GPU."""

import dataclasses
import itertools
import logging
import pickle

import pytest

import bridges
from tests.support import LIBRARIES, MIB, NUMBA, address, allocate, contents, fill


def test_a_block_is_listed_until_it_is_released(pool):
    block = pool.allocate(1000)
    assert (block.nbytes, block.device, block.library) == (1000, 0, "user")
    assert pool.allocations == {block.ptr: block}
    block.release()
    assert pool.allocations == {}


def test_releasing_again_does_not_free_the_next_user_of_the_address(pool):
    stale = pool.allocate(MIB)
    stale.release()
    pool.trim()
    fresh = [pool.allocate(MIB) for _ in range(3)]
    stale.release()
    assert sorted(pool.allocations) == sorted(block.ptr for block in fresh)
    for block in fresh:
        block.release()


def test_live_and_peak_follow_the_arithmetic(pool):
    a, b = allocate("numba", 3 * MIB), allocate("cupy", 5 * MIB + 1)
    del a
    c = allocate("helper", 2 * MIB)
    now = bridges.snapshot()
    assert (now.live_bytes, now.peak_bytes) == (7 * MIB + 1, 8 * MIB + 1)
    assert now.reserved_bytes >= now.live_bytes + now.held_bytes
    assert {(r.ptr, r.library) for r in now.blocks} == {(address(b), "cupy"), (address(c), NUMBA)}


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_library_counts_in_the_totals(pool, library):
    array = allocate(library, 3 * MIB)
    assert bridges.snapshot().live_bytes == 3 * MIB
    del array
    now = bridges.snapshot()
    assert (now.live_bytes, now.peak_bytes) == (0, 3 * MIB)


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(LIBRARIES, 2)))
def test_what_one_library_frees_another_reuses(caching_pool, cuda, first, second):
    bridges.install(hold_limit="16MiB")
    allocate(first, 96 * MIB)
    cuda.synchronize()
    reserved = bridges.snapshot().reserved_bytes
    array = allocate(second, 96 * MIB)
    assert 96 * MIB <= bridges.snapshot().reserved_bytes == reserved
    del array


def test_live_arrays_keep_their_contents_through_churn(pool):
    bridges.install(hold_limit="1MiB")
    kept = {}
    for index in range(200):
        nbytes = 1000 * (1 + index % 3)
        array = allocate(LIBRARIES[index % len(LIBRARIES)], nbytes)
        fill(array, index, nbytes)
        if index % 7 == 0:
            kept[index] = array, nbytes
    assert all(contents(*kept[index]) == {index} for index in kept)


@pytest.mark.parametrize("library", LIBRARIES)
def test_zero_bytes_work_any_number_of_times(pool, library):
    arrays = [allocate(library, 0) for _ in range(100)] + [pool.allocate(0), pool.allocate(0)]
    arrays[-1].release()
    del arrays
    assert (pool.allocations, bridges.snapshot().live_bytes) == ({}, 0)


@pytest.mark.parametrize(
    ("size", "error"),
    [
        (-1, ValueError),
        (1.5, TypeError),
        ("8", TypeError),
        (True, TypeError),
        (1 << 64, ValueError),
    ],
)
def test_a_bad_size_changes_nothing(pool, size, error):
    with pytest.raises(error, match="nbytes"):
        pool.allocate(size)
    assert bridges.snapshot().peak_bytes == 0


@pytest.mark.parametrize(("stream", "error"), [("0", TypeError), (-1, ValueError), (7, ValueError)])
def test_a_bad_stream_is_refused(pool, stream, error):
    with pytest.raises(error, match="stream"):
        pool.allocate(8, stream=stream)


def test_trim_gives_everything_back_when_nothing_is_live(pool):
    arrays = [allocate("numba", MIB) for _ in range(10)]
    del arrays
    reserved = bridges.snapshot().reserved_bytes
    assert bridges.trim() == reserved
    now = bridges.snapshot()
    assert (now.held_bytes, now.reserved_bytes) == (0, 0)


@pytest.mark.parametrize("name", ["cupy", "driver", "direct"])  # RMM's pool cannot
def test_trim_gives_memory_back_beside_a_live_array(name):
    bridges.install(name)
    kept, dropped = allocate("cupy", MIB), allocate("numba", 256 * MIB)
    fill(kept, 7, MIB)
    del dropped
    bridges.trim()
    assert bridges.snapshot().reserved_bytes <= 64 * MIB
    assert contents(kept, MIB) == {7}


def test_a_small_held_block_does_not_keep_a_large_slab_from_reuse(caching_pool):
    bridges.install(hold_limit="16MiB")
    allocate("numba", 256 * MIB)
    allocate("cupy", 4096)
    allocate("numba", 256 * MIB)
    assert bridges.snapshot().reserved_bytes < 384 * MIB


def test_a_snapshot_is_frozen_and_pickles(pool):
    array = allocate("cupy", MIB)
    now = bridges.snapshot()
    assert pickle.loads(pickle.dumps(now)) == now
    with pytest.raises(dataclasses.FrozenInstanceError):
        now.live_bytes = 0
    del array
    assert now.live_bytes == MIB


def test_snapshots_subtract_to_what_survived(pool):
    old, replaced = allocate("numba", 1000), allocate("cupy", MIB)
    before = bridges.snapshot()
    del replaced
    bridges.trim()  # so that the next array may well have the same address and size
    new = allocate("cupy", MIB)
    change = bridges.snapshot() - before
    assert (change.live_bytes, [r.ptr for r in change.blocks]) == (MIB, [address(new)])
    del old


def test_logging_follows_the_level_at_once(pool, caplog):
    allocate("cupy", 1000)
    assert not caplog.records
    with caplog.at_level(logging.DEBUG, logger="bridges"):
        ptr = address(allocate("cupy", 1000))
    allocate("cupy", 1000)
    tail = f"1000 bytes at {ptr:#x} on GPU 0 for cupy"
    assert caplog.messages == [f"allocate {tail}", f"free {tail}"]


def test_a_logger_that_is_disabled_is_not_called(monkeypatch):
    logger = logging.getLogger("bridges")
    logger.setLevel(logging.NOTSET)
    monkeypatch.setattr(logger, "disabled", True)  # `dictConfig` does this by default.
    monkeypatch.setattr(logger, "debug", pytest.fail)
    bridges.install()
    assert allocate("cupy", 1000).size


def test_a_device_that_does_not_exist_is_refused(pool):
    with pytest.raises(ValueError, match="device"):
        bridges.snapshot(99)


def test_varied_sizes_reuse_blocks_and_still_count_exactly(caching_pool, cuda):
    for _ in range(300):
        address(allocate("numba", 10_000))
    cuda.synchronize()
    reserved = bridges.snapshot().reserved_bytes
    arrays = [allocate("numba", 9_000 + index) for index in range(20)]
    now = bridges.snapshot()
    assert (now.live_bytes, now.reserved_bytes) == (sum(array.size for array in arrays), reserved)


def test_every_block_is_on_512_bytes_as_a_texture_needs(pool):
    arrays = [allocate(library, 200) for library in ("rmm", "cupy", "numba", "cupy") * 6]
    assert not [array for array in arrays[1::2] + arrays[2::4] if address(array) % 512]
    del arrays
    assert bridges.snapshot().live_bytes == 0
