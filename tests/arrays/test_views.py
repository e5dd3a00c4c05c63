"""`to_numba` and `to_cupy`."""

import gc
import weakref
from types import SimpleNamespace

import cupy
import numpy as np
import pytest

import bridges
from tests.support import MIB, Exporter, address, allocate

VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "strided": lambda x: x[1:, ::2],
    "reversed": lambda x: x[::-1, ::-2],
    "0-d": lambda x: x[1, 2, ...],
    "empty": lambda x: x[:0],
    "broadcast": lambda x: cupy.broadcast_to(x[0], (3, 6)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_layout_goes_there_and_back_without_a_copy(view):
    bridges.install("cupy")
    source = VIEWS[view](cupy.ndarray((4, 6), np.float32))
    there = bridges.to_numba(source)
    for array in (there, bridges.to_cupy(there)):
        assert (array.shape, array.strides, array.dtype) == (
            source.shape,
            source.strides,
            source.dtype,
        )
        assert address(array) == (address(source) if source.size else 0)
    assert len(bridges.snapshot().blocks) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("view", VIEWS)
def test_kernels_see_the_right_elements(cuda, view):
    @cuda.jit
    def copy_2d(out, values):
        for row in range(values.shape[0]):
            for column in range(values.shape[1]):
                out[row, column] = values[row, column]

    @cuda.jit
    def copy_0d(out, values):
        out[()] = values[()]

    bridges.install("rmm")
    source = VIEWS[view](cupy.arange(24.0).reshape(4, 6))
    there, out = bridges.to_numba(source), bridges.device_array(source.shape)
    (copy_2d if source.ndim else copy_0d)[1, 1](out, there)
    for array in (bridges.to_cupy(out), bridges.to_cupy(there), bridges.to_cupy(source)):
        assert np.array_equal((array + 0).get(), source.get())


@pytest.mark.parametrize(
    ("library", "convert"), [("cupy", bridges.to_numba), ("numba", bridges.to_cupy)]
)
def test_every_view_keeps_the_block(pool, library, convert):
    piece = convert(allocate(library, MIB))[10:][5:]
    gc.collect()
    assert bridges.snapshot().live_bytes == MIB
    del piece
    assert bridges.snapshot().live_bytes == 0


@pytest.mark.parametrize("installed", [True, False])
@pytest.mark.parametrize("convert", [bridges.to_numba, bridges.to_cupy])
def test_a_foreign_owner_is_kept_until_a_fence_has_passed(fake, convert, installed):
    def new_foreign():
        return Exporter(theirs.malloc(8))

    theirs = cupy.cuda.MemoryPool()
    foreign = new_foreign()
    if installed:
        bridges.install("cupy")
        allocate("numba", 8)
    owner, piece = weakref.ref(foreign), convert(foreign)[2:]
    with cupy.cuda.Stream(non_blocking=True) as stream:
        work = fake.run(address(piece), 8, stream.ptr)
    del foreign, piece
    convert(new_foreign())
    assert owner() is not None and not work.done
    fake.finish()
    for _ in range(600):
        allocate("numba", 8) if installed else convert(new_foreign())
    assert owner() is None


def test_streams_are_ordered_without_a_host_wait(fake):
    bridges.install("cupy")
    ours, theirs = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
    with theirs:
        source = allocate("cupy", 8)
        written = fake.run(address(source), 8, theirs.ptr)
        view = bridges.to_numba(source, stream=ours)
        assert written in fake.on_stream(ours.ptr) and int(view.stream) == ours.ptr
        bridges.to_numba(source)
        assert written in fake.on_stream(0)
        rewritten = fake.run(address(source), 8, ours.ptr)
        bridges.to_cupy(allocate("numba", 8), stream=ours)
        assert rewritten in fake.on_stream(theirs.ptr)
    exported = fake.new_stream(non_blocking=True)
    pending = fake.run(address(source), 8, exported)
    bridges.to_numba(Exporter(source, stream=exported), stream=ours.ptr)
    assert pending in fake.on_stream(ours.ptr) and fake.host_waits == 0


def test_naming_a_blocking_stream_does_not_make_it_wait_for_the_others(fake, cuda):
    bridges.install("cupy")
    source, first, second = allocate("cupy", 8), cuda.stream(), cuda.stream()
    other = fake.run(0, 0, int(first))
    bridges.to_numba(source, stream=second)
    assert other not in fake.on_stream(int(second))


@pytest.mark.parametrize("convert", [bridges.to_numba, bridges.to_cupy])
def test_what_is_not_a_plain_gpu_array_is_refused(convert):
    for thing in (np.zeros(3), [1, 2], None):
        with pytest.raises(TypeError, match="not a GPU array"):
            convert(thing)
    with pytest.raises(ValueError, match="nulls"):
        convert(Exporter(allocate("cupy", 8), mask=object()))
    with pytest.raises(TypeError, match="stream"):
        convert(allocate("numba", 8), stream="mine")


def test_records_and_datetimes_keep_their_dtype():
    bridges.install("cupy")
    for dtype in (np.dtype([("a", "i4"), ("b", "f8")], align=True), np.dtype("M8[us]")):
        assert bridges.to_numba(bridges.to_cupy(bridges.device_array(3, dtype))).dtype == dtype


@pytest.mark.gpu
@pytest.mark.parametrize("convert", [bridges.to_numba, bridges.to_cupy])
def test_an_object_with_only_dlpack(convert):
    source = cupy.arange(12.0).reshape(3, 4).T
    thing = SimpleNamespace(
        __dlpack__=source.__dlpack__, __dlpack_device__=source.__dlpack_device__
    )
    assert (bridges.to_cupy(convert(thing)) == source).all()


@pytest.mark.parametrize("ours", [True, False])
def test_a_small_slice_does_not_hide_a_large_parent_from_the_hold_limit(ours):
    parents = [allocate("numba", 20 * MIB) for _ in range(4)] if not ours else None
    bridges.install("cupy", hold_limit="16MiB")
    parents = parents or [allocate("numba", 20 * MIB) for _ in range(4)]
    pointers = [weakref.ref(parent.gpu_data.view(0).owner) for parent in parents]
    while parents:
        bridges.to_cupy(parents.pop()[:10])
    assert not any(pointer() for pointer in pointers)
