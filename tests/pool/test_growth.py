"""A source does not grow beside idle memory, and no small block is cut from a huge idle slab."""

from types import SimpleNamespace

import pytest

import bridges
from bridges._pool import surplus
from tests.support import FAKE, MIB, allocate

STAGE = (256 if FAKE else 2048) * MIB
TRIMMING_POOLS = ["cupy", "rmm", "torch", "auto"]


def reserved():
    return bridges.snapshot().reserved_bytes


def stage(pieces, library="numba"):
    """Returns the most that was reserved."""
    arrays, most = [], 0
    for _ in range(pieces):
        arrays.append(allocate(library, STAGE // pieces))
        most = max(most, reserved())
    return most


@pytest.mark.parametrize("name", TRIMMING_POOLS)
def test_stages_in_ever_larger_arrays_reserve_one_stage(name):
    bridges.install(name, hold_limit=STAGE // 8)
    stages = zip((4, 2, 1, 4, 1, 2), ("cupy", "numba") * 3, strict=True)
    assert max(stage(*each) for each in stages) <= STAGE * 9 // 8


@pytest.mark.parametrize("name", ["cupy", "torch"])
@pytest.mark.parametrize("pieces", [(128, 64), (1, 128)])
def test_so_do_stages_of_arrays_that_are_not_large(name, pieces):
    bridges.install(name, hold_limit=STAGE // 32)
    assert max(map(stage, pieces)) <= STAGE * 5 // 4


@pytest.mark.alone
@pytest.mark.parametrize("name", [*TRIMMING_POOLS, "driver"])
def test_a_few_small_arrays_do_not_keep_a_huge_slab_from_the_card(name):
    bridges.install(name)
    card = bridges.snapshot().card_total_bytes
    allocate("numba", int(card * 0.55))
    small = [allocate("cupy", 2 * MIB) for _ in range(8)]
    assert allocate("numba", int(card * 0.7)).size > len(small)


def test_a_small_block_is_cut_after_all_if_there_is_no_other_room():
    bridges.install("cupy", limit=STAGE)
    allocate("numba", STAGE)
    kept = allocate("numba", STAGE * 7 // 8)
    assert allocate("numba", 2 * MIB).size and reserved() == STAGE > kept.size


@pytest.mark.parametrize("name", TRIMMING_POOLS)
@pytest.mark.parametrize("turn", [(4, 1), (1, 2, 3), (1, 64)])
def test_a_loop_that_alternates_between_sizes_soon_stops_trimming(fake, monkeypatch, name, turn):
    monkeypatch.setattr(surplus, "time", SimpleNamespace(monotonic=float))  # The loop is quick.
    monkeypatch.setitem(globals(), "STAGE", 96 * MIB)  # All its slabs fit in a fifth of the card.
    bridges.install(name, hold_limit=STAGE // 32)
    for pieces in turn * 12:
        stage(pieces)
    slabs = dict(fake.cards[0].taken)
    monkeypatch.setattr(fake.cards[0], "allocate", lambda _: pytest.fail("it grew again"))
    for pieces in turn * 2:
        stage(pieces)
    assert fake.cards[0].taken == slabs


@pytest.mark.parametrize("name", ["cupy", "torch"])
@pytest.mark.parametrize("reason", ["unsafe", "defer_cleanup"])
def test_nothing_is_trimmed_where_waiting_for_the_gpu_is_ruled_out(cuda, name, reason):
    bridges.install(name, hold_limit=0, stream_safe=reason != "unsafe")
    stage(2, "cupy")
    if reason == "unsafe":
        stage(1)
    else:
        with cuda.defer_cleanup():
            stage(1)
    free = bridges.snapshot().reserved_bytes
    assert bridges.trim() >= 2 * STAGE and free >= STAGE


def test_a_pool_of_the_users_is_trimmed_before_it_grows(fake):
    class Caching(bridges.Pool):
        idle, used = [], 0

        def _take(self, nbytes, device, stream):
            self.used += nbytes
            return fake.allocate(nbytes), None

        def _give(self, ptr, nbytes, handle, device):
            self.used -= nbytes
            self.idle.append((ptr, nbytes))

        def _trim(self, device):
            while self.idle:
                fake.free(self.idle.pop()[0])

        def _usage(self, device):
            return self.used + sum(nbytes for _, nbytes in self.idle), self.used

    bridges.install(Caching())
    allocate("numba", STAGE // 2)
    assert stage(1) == STAGE
