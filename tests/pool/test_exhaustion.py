"""Limits, recovery, and the out-of-memory error."""

import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import cupy
import pytest

import bridges
from bridges._base.sizes import Share, parse_size
from tests.support import FAKE, GIB, LIBRARIES, MIB, allocate, on_device, run, script

LIMIT = 320 * MIB


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (8 * GIB, 8 * GIB),
        (8e9, 8 * 10**9),
        ("8000000000", 8 * 10**9),
        *((text, 8 * GIB) for text in ("8GiB", "8gib", " 8 GIB ", "8\N{NO-BREAK SPACE}GiB", "8Gi")),
        *((text, 8 * 10**9) for text in ("8 GB", "8gb", "8G", "8000 MB")),
        (".5GiB", GIB // 2),
        ("80%", Share(0.8)),
        ("80 %", Share(0.8)),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text, "limit") == size


@pytest.mark.parametrize(
    "text",
    [
        0.8,
        8,
        8.0,
        "8",
        "0.8",
        "",
        "lots",
        "8 bananas",
        "8,5GB",
        "-1GB",
        "120%",
        "nan%",
        float("inf"),
    ],
)
def test_an_unclear_size_gets_the_forms_to_use(text):
    with pytest.raises(ValueError, match=r'"8GiB".*"80%"'):
        bridges.install(limit=text)


def test_a_share_is_of_the_card(pool):
    bridges.install(limit="25%")
    now = bridges.snapshot()
    assert now.limit_bytes == now.card_total_bytes // 4


@pytest.mark.parametrize("pieces", [1, 32])
def test_libraries_take_turns_with_70_percent_of_the_limit(pool, pieces):
    bridges.install(limit=LIMIT)
    on_device(pool).surplus.for_keepers = GIB  # It is that on a real card.
    for first, second in (("cupy", "numba"), ("numba", "cupy")):
        arrays = [allocate(first, 224 * MIB // pieces) for _ in range(pieces)]
        del arrays
        array = allocate(second, 224 * MIB)
        assert bridges.snapshot().reserved_bytes <= LIMIT
        del array


@pytest.mark.parametrize("library", LIBRARIES)
def test_held_blocks_and_garbage_are_given_up_first(pool, library):
    bridges.install(limit=LIMIT, hold_limit=LIMIT)
    allocate("numba", 200 * MIB)
    allocate(library, 190 * MIB)
    gc.disable()
    try:
        cycle = [allocate("cupy", 200 * MIB)]
        cycle.append(cycle)
        del cycle
        assert allocate(library, 180 * MIB) is not None
    finally:
        gc.enable()


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_spill_callback_is_called_whichever_library_ran_out(pool, library):
    bridges.install(limit=LIMIT)
    cache, asked = [allocate("cupy", 200 * MIB), allocate("numba", MIB), allocate("numba", MIB)], []
    pool.on_out_of_memory(lambda nbytes: False)

    @pool.on_out_of_memory
    def spill(nbytes):
        asked.append(nbytes)
        return cache.pop() is not None

    assert allocate(library, 192 * MIB) is not None
    assert asked == [192 * MIB] * 3


def test_a_callback_that_frees_nothing_or_allocates_cannot_loop(pool):
    bridges.install(limit=LIMIT)
    kept, calls = allocate("numba", 200 * MIB), []

    def hopeful(nbytes):
        calls.append(nbytes)
        with pytest.raises(MemoryError):
            allocate("cupy", 200 * MIB)
        return True

    pool.on_out_of_memory(hopeful)
    with pytest.raises(bridges.OutOfMemoryError):
        allocate("numba", 200 * MIB)
    assert 0 < len(calls) < 100
    del kept


def test_room_made_by_a_callback_that_returns_nothing_is_used(pool):
    bridges.install(limit=LIMIT)
    cache = [allocate("numba", 200 * MIB)]
    pool.on_out_of_memory(lambda nbytes: cache.clear())
    assert allocate("numba", 200 * MIB) is not None


def test_an_error_in_a_callback_reaches_the_caller(pool):
    bridges.install(limit=LIMIT)
    kept = allocate("numba", 200 * MIB)
    pool.on_out_of_memory(lambda nbytes: 1 / 0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            allocate("cupy", 200 * MIB)
    with pytest.raises(TypeError, match="callable"):
        pool.on_out_of_memory(None)
    del kept


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("limit", "cause"), [(LIMIT, "whole limit"), (None, "whole card")])
def test_a_request_that_can_never_fit_skips_the_callbacks(pool, library, limit, cause):
    bridges.install(limit=limit)
    calls = []
    pool.on_out_of_memory(calls.append)
    with pytest.raises(MemoryError, match=cause):
        allocate(library, 1 << 42)
    assert not calls and bridges.snapshot().reserved_bytes <= 64 * MIB
    assert allocate(library, MIB) is not None


def test_the_error_gives_the_figures_and_pickles(pool):
    bridges.install(limit=LIMIT)
    kept = allocate("cupy", 200 * MIB), allocate("cupy", 24 * MIB)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError) as caught:
        allocate("cupy", 150 * MIB)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert type(error) is type(caught.value) and isinstance(error, bridges.OutOfMemoryError)
        assert (error.nbytes, error.live_bytes, error.held_bytes) == (150 * MIB, 224 * MIB, 0)
        assert (error.limit_bytes, error.cause) == (LIMIT, "limit")
        assert error.reserved_bytes >= 224 * MIB and error.card_free_bytes > 0
        for part in ("150.0 MiB", "pass the limit", "limit 320.0 MiB", "224.0 MiB in 2 cupy block"):
            assert part in str(error)
    del kept


def test_handlers_for_numbas_error_still_catch(pool, cuda):
    with pytest.raises(cuda.cudadrv.driver.CudaAPIError) as caught:
        cuda.device_array(1 << 42, "u1")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert copy.code == 2 and "whole card" in copy.msg and isinstance(copy, MemoryError)


def test_the_error_opens_where_cupy_is_not_imported(pool):
    with pytest.raises(MemoryError) as caught:
        allocate("cupy", 1 << 42)
    data = pickle.dumps(caught.value)
    code = f"import pickle, sys; print(pickle.loads({data!r}), 'cupy' in sys.modules)"
    assert run("-c", code).stdout == f"{caught.value} False\n"


def test_a_kept_error_keeps_no_block_alive(pool):
    bridges.install(limit=LIMIT)
    arrays = [allocate("numba", 200 * MIB)]
    reference = weakref.ref(arrays[0])
    with pytest.raises(MemoryError) as kept:
        allocate("cupy", 200 * MIB)
    arrays.clear()
    assert reference() is None and allocate("cupy", 200 * MIB) is not None
    assert kept.value.__context__ is None


def test_the_error_says_when_a_pause_is_the_cause(pool, cuda):
    bridges.install(limit=LIMIT)
    with cuda.defer_cleanup():
        allocate("numba", 200 * MIB)
        with pytest.raises(MemoryError, match="defer_cleanup"):
            allocate("numba", 200 * MIB)


@pytest.mark.parametrize("name", ["cupy", "rmm"])
def test_the_error_says_when_fragmentation_is_the_cause(name):
    bridges.install(name, limit=LIMIT, hold_limit=0)
    allocate("numba", 300 * MIB)
    pieces = [allocate("numba", nbytes * MIB) for nbytes in (250, 50)]
    del pieces[0]
    with pytest.raises(bridges.OutOfMemoryError, match="fragmentation") as caught:
        allocate("numba", 260 * MIB)
    assert caught.value.cause == "fragmentation"


@pytest.mark.alone
def test_libraries_take_turns_with_60_percent_of_the_card(pool):
    nbytes = int(bridges.snapshot().card_total_bytes * 0.6)
    for library in ("cupy", "numba", "rmm", "helper", "cupy"):
        array = allocate(library, nbytes)
        assert bridges.snapshot().live_bytes == nbytes
        del array


@pytest.mark.alone
@pytest.mark.parametrize("library", ["numba", "rmm"])
def test_after_the_card_runs_out_it_is_not_left_reserved(pool, library):
    nbytes = int(bridges.snapshot().card_total_bytes * 0.6)
    kept = allocate("cupy", nbytes)
    with pytest.raises(MemoryError, match="card is full"):
        allocate(library, nbytes)
    assert bridges.snapshot().card_free_bytes > nbytes // 2
    del kept
    assert allocate(library, nbytes) is not None


@pytest.mark.alone
def test_an_earlier_pool_and_cupys_cache_are_emptied():
    nbytes = int(bridges.snapshot().card_total_bytes * 0.6)
    early = allocate("cupy", nbytes)
    bridges.install("rmm")
    del early  # into CuPy's own cache
    middle = allocate("numba", nbytes)
    bridges.install("direct")
    del middle  # into the RMM pool
    assert allocate("numba", nbytes) is not None


def test_a_limit_set_late_binds_rmm_too(pool):
    kept = allocate("numba", 200 * MIB)
    bridges.install(limit=LIMIT)
    with pytest.raises(MemoryError, match="limit"):
        allocate("rmm", 200 * MIB)
    del kept


def test_a_request_past_cupys_own_limit_skips_the_callbacks():
    calls = []
    bridges.install("cupy").on_out_of_memory(calls.append)
    cupy.get_default_memory_pool().set_limit(size=MIB)
    with pytest.raises(MemoryError, match="whole limit"):
        allocate("numba", 2 * MIB)
    assert not calls


def test_a_stored_traceback_is_named_and_left_alone(monkeypatch):
    def fail():
        array = allocate("cupy", 200 * MIB)
        raise ValueError(array.size)

    bridges.install("cupy", limit="256MiB")
    try:
        fail()
    except ValueError as error:
        monkeypatch.setattr(sys, "last_value", error, raising=False)
    with pytest.raises(MemoryError, match=r"stored traceback .* 200.0 MiB: run %gpumem free"):
        allocate("numba", 100 * MIB)
    assert bridges.snapshot().live_bytes == 200 * MIB
    still_named = sys.last_value.__traceback__.tb_next.tb_frame.f_locals["array"]
    with pytest.raises(MemoryError, match="Drop the arrays"):
        allocate("numba", still_named.size // 2)
    monkeypatch.undo()


@pytest.mark.gpu
def test_another_threads_fft_plans_are_freed():
    def plan():
        cupy.fft.fft(cupy.ones((1 << 20) + 7, "c16"))

    bridges.install("cupy", limit="256MiB")
    with ThreadPoolExecutor(1) as thread:
        thread.submit(plan).result()
        assert bridges.snapshot().live_bytes > 16 * MIB
        allocate("numba", 250 * MIB)
        thread.submit(plan).result()
        bridges.trim()


def test_in_ipython_pytorchs_own_error_is_followed_by_the_parts_of_the_card():
    printed = script(
        """
        import sys
        from IPython.core.interactiveshell import InteractiveShell
        sys.stderr, shell = sys.stdout, InteractiveShell.instance()
        shell.run_cell("import bridges, cupy, torch; bridges.install(); a = cupy.empty(8 << 20)")
        shell.run_cell("raise ValueError('out of memory')")
        shell.run_cell("torch.empty(1 << 40, dtype=torch.uint8, device='cuda')")
        if fake is None:
            shell.run_cell("import jax; jax.numpy.zeros((1 << 20, 1 << 18)).block_until_ready()")
    """,
        TF_CPP_MIN_LOG_LEVEL="3",
    )
    _, *reports = printed.split("Where the memory of GPU 0 is")
    assert len(reports) == (1 if FAKE else 2), printed
    assert all("live 64.0 MiB" in report for report in reports)
