"""In the checking mode, an index out of range raises at its launch. The fake runs these kernels."""

import contextlib
import inspect

import cupy
import numpy as np
import pytest

import bridges
from tests.fake.on_the_host import running_kernels
from tests.launches import launches
from tests.support import FAKE, script


@pytest.fixture(autouse=True)
def _checking(cuda):
    with running_kernels(cuda) if FAKE else contextlib.nullcontext():
        bridges.install(check=True)
        yield


def line_of(function, text):
    lines, first = inspect.getsourcelines(function.py_func)
    return f"test_indexes.py:{first + next(n for n, line in enumerate(lines) if text in line)} "


@pytest.fixture
def put(cuda):
    @cuda.jit
    def put(values, row, column):
        values[row, column] = 7

    return put


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ((0, 4), "index 4 .* axis 1 with size 4"),  # This stays inside the array.
        ((3, 0), "index 3 .* axis 0 with size 3"),
        ((-4, 0), "index -4 .* axis 0 with size 3"),
        ((0, 1 << 40), f"index {1 << 40} .* axis 1"),
    ],
)
def test_a_bad_index_names_the_kernel_and_its_line_once_and_writes_nothing(
    cuda, put, index, message
):
    values = cuda.to_device(np.zeros((3, 4), np.int64))
    where = f"{message}.*{line_of(put, '= 7')}in the kernel put"
    with pytest.raises(IndexError, match=where):
        put[1, 1](values, *index)
    bridges.check()
    put[1, 1](values, -1, -4)
    assert np.flatnonzero(values.copy_to_host()).tolist() == [8]


def test_the_thread_is_named_and_the_others_do_their_work(cuda):
    @cuda.jit
    def shift(out, values):
        i = cuda.grid(1)
        out[i] = values[i + 1]

    out = cuda.to_device(np.zeros(64, np.int64))
    with pytest.raises(IndexError, match=r"index 64 .*thread \(31, 0, 0\), block \(1, 0, 0\)"):
        shift[2, 32](out, cuda.to_device(np.arange(64)))
    assert out.copy_to_host().tolist() == [*range(1, 64), 0]


@pytest.mark.parametrize("signature", [[], ["int64(int64[::1], int64)"]])
@pytest.mark.parametrize("inline", ["never", "always"])
def test_a_device_function_is_checked_only_while_checking_is_on(cuda, signature, inline):
    @cuda.jit(*signature, device=True, inline=inline)
    def get(values, i):
        return values[i]

    def first(out, values, i):
        out[0] = get(values, i)

    out, values = cuda.to_device(np.zeros(1, np.int64)), cuda.to_device(np.arange(8))
    earlier = cuda.jit(first)
    for kernel in (earlier, cuda.jit(first), earlier):
        bridges.install(check=False)
        kernel[1, 1](out, values[:4], 5)
        assert out.copy_to_host()[0] == 5
        bridges.install(check=True)
        with pytest.raises(IndexError, match=f"{line_of(get, 'return')}in the kernel first"):
            kernel[1, 1](out, values[:4], 6)
        assert out.copy_to_host()[0] == 5


def test_atomic_operations_rows_local_arrays_and_cupys_arrays_are_checked(cuda):
    @cuda.jit
    def work(values, case):
        local = cuda.local.array(2, np.int64)
        if case == 0:
            cuda.atomic.add(values, (0, 3), 1)
        elif case == 1:
            values[0, 0] = values[2][0]
        elif case == 2:
            local[case] = 1
        for value in values[0, 1:]:
            values[1, 0] += value

    values = cupy.ndarray((2, 3), np.int64)
    for case, text in enumerate(["atomic", "values[2]", "local[case]"]):
        with pytest.raises(IndexError, match=line_of(work, text)):
            work[1, 1](values, case)
    work[1, 1](values, 3)


def test_a_checked_kernel_has_the_constants_that_numba_compiled_in(cuda):
    globals()["STEP"], kernels = 10, []
    step = cuda.jit("int64()", device=True)(lambda: STEP)  # noqa: F821
    del globals()["STEP"]
    for n in range(3):

        @cuda.jit("void(int64[::1])")
        def put(out):
            out[n] = n + step()  # noqa: B023

        kernels.append(put)
    out = cuda.to_device(np.zeros(3, np.int64))
    for kernel in kernels:
        kernel[1, 1, 0, 8](out)
    assert out.copy_to_host().tolist() == [10, 11, 12]


def test_a_recursive_device_function_is_checked(cuda):
    @cuda.jit("int64(int64[::1], int64)", device=True)
    def total(values, n):
        return values[n] + (total(values, n - 1) if n else 0)

    @cuda.jit
    def add_up(values, n):
        values[0] = total(values, n)

    values = cuda.to_device(np.arange(4))
    add_up[1, 1](values, 3)
    assert values.copy_to_host()[0] == 6
    with pytest.raises(IndexError, match="index 4"):
        add_up[1, 1](values, 4)


def test_a_kernel_on_disk_is_neither_used_unchecked_nor_replaced(tmp_path):
    (tmp_path / "kernels.py").write_text(
        "from numba import cuda\n@cuda.jit(cache=True)\ndef put(values, i): values[i] = 1"
    )
    program = f"""
        import contextlib, sys, bridges, pytest
        from numba import cuda
        sys.path.insert(0, {str(tmp_path)!r})
        from kernels import put
        from tests.fake.on_the_host import running_kernels
        bridges.install(check=CHECK)
        with running_kernels(cuda) if fake and CHECK else contextlib.nullcontext():
            with pytest.raises(IndexError) if CHECK else contextlib.nullcontext():
                put[1, 1](cuda.device_array(8, "i8")[:4], 5)
        print(len(put.stats.cache_hits), "cas" in "".join(put.inspect_asm().values()))
    """
    outputs = [script(program.replace("CHECK", str(check))) for check in (True, False, True)]
    assert outputs == ["0 False\n", "1 False\n", "1 False\n"]


@pytest.mark.gpu
def test_a_graph_is_checked_after_its_replay_and_a_debug_kernel_says_as_much(cuda, put):
    values = cuda.device_array((3, 4))
    put[1, 1](values, 0, 0)
    with bridges.capture() as graph:
        put[1, 1, graph.stream](values, 0, 9)
    with pytest.raises(IndexError, match="index 9 .* kernel put"):
        graph.launch()
    with pytest.raises(IndexError, match="index 9 .* kernel put"):
        cuda.jit(put.py_func, debug=True, opt=False)[1, 1](values, 0, 9)


def test_the_short_way_launches_the_twin_only_while_checking_is_on(cuda, put):
    values = cuda.to_device(np.zeros((3, 4), np.int64))
    with launches() as seen:
        for is_on in (False, True, False, True):
            bridges.install(check=is_on)
            put[1, 1](values, 0, 0)
            with pytest.raises(IndexError) if is_on else contextlib.nullcontext():
                put[1, 1](values, 0, 4)
    assert [whose for whose, *_ in seen] == ["numba", "ours"] * 4


@pytest.mark.parametrize("offset", [-512, -1, 1025, 2047])
def test_a_kernel_that_writes_at_either_end_of_a_guard_is_named(cuda, offset):
    @cuda.jit
    def stray(other, values, view):
        view[0] = 0

    other, values = cuda.device_array(7), cuda.device_array(1025, "u1")
    stray[1, 1](other, values, values)
    view = type(values)((1,), (1,), values.dtype, gpu_data=values.gpu_data.view(offset, offset + 1))
    for _ in range(2):
        with pytest.raises(bridges.CheckError, match=f"kernel stray .* at byte {offset:,}"):
            stray[1, 1](other, values, view)
