"""Ordinary programs get the right value, or an error that arrives and names its cause."""

import gc
import pickle
import weakref
from multiprocessing.reduction import ForkingPickler

import cupy
import numpy as np
import pytest

import bridges
from tests.support import MIB, address, allocate, launch, run, script


@pytest.mark.parametrize("library", ["cupy", "numba", "cuda.core"])
def test_the_class_of_an_error_crosses_processes_as_a_data_loader_sends_it(library):
    bridges.install("cupy")
    with pytest.raises(MemoryError) as caught:
        allocate(library, 1 << 42)
    data = bytes(ForkingPickler.dumps(caught.type))
    again = pickle.loads(data)("Caught in a worker")
    assert type(again) is caught.type and str(again) == "Caught in a worker"
    assert type(pickle.loads(pickle.dumps(again))) is caught.type
    assert library != "numba" or (again.code, again.msg) == (2, "Caught in a worker")
    code = f"import pickle; print(issubclass(pickle.loads({data!r}), MemoryError))"
    assert run("-c", code).stdout == "True\n"


@pytest.mark.fake
@pytest.mark.parametrize("part", [slice(None), slice(8, None)])
def test_the_owner_of_an_array_from_an_address_outlasts_its_kernel(fake, part):
    class Owner:
        ptr = fake.allocate(MIB)

    bridges.install("cupy")
    for _ in range(2):  # The second launch takes the shorter way.
        owner = Owner()
        reference = weakref.ref(owner)
        array = bridges.device_array_from_ptr(owner.ptr, MIB, "u1", owner=owner)
        launch(fake, array[part], fake.new_stream(non_blocking=True))
        del owner, array
        gc.collect()
        assert reference() is not None
        bridges.trim()
        gc.collect()
        assert reference() is None
    fake.free(Owner.ptr)


@pytest.mark.parametrize("shape", [4, (2, 2)])
def test_a_record_dtype_is_aligned_only_if_that_was_asked_for(cuda, shape):
    bridges.install("cupy")
    for is_aligned in (True, False, True):
        dtype = np.dtype([("a", "f4"), ("b", "f4")], align=is_aligned)
        arrays = [make(shape, dtype) for make in (bridges.device_array, cuda.device_array)]
        arrays += [bridges.to_numba(arrays[0])[1:], bridges.to_numba(cupy.ndarray(shape, dtype))]
        assert [array.dtype.isalignedstruct for array in arrays] == [is_aligned] * 4


def test_a_view_of_a_broadcast_tensor_can_be_sliced(cuda, monkeypatch):
    import torch

    bridges.install("cupy")
    tensor = allocate("torch", 4)
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda _: pytest.fail("asked"), raising=False)
    interface = tensor.__cuda_array_interface__ | {"shape": (3, 4), "strides": (0, 1)}
    row = cuda.from_cuda_array_interface(interface, owner=tensor)[1]
    assert row.shape == (4,) and address(row) == address(tensor)


def test_an_allocator_that_a_library_gave_cupy_goes_on_serving_it():
    def theirs(nbytes):
        served.append(nbytes)
        return cupy.get_default_memory_pool().malloc(nbytes)

    served = []
    cupy.cuda.set_allocator(theirs)
    with pytest.warns(RuntimeWarning, match="cupy is not on the shared pool"):
        pool = bridges.install()
    arrays = allocate("cupy", 1000), allocate("numba", 1000)
    assert served == [1000] and list(pool.allocations) == [address(arrays[1])]


@pytest.mark.fake
@pytest.mark.parametrize("name", ["GPU-8932f937", "MIG-c6d4f1ef-42e4-5de3-91c7-45d71c87eb3f"])
def test_a_short_or_mig_uuid_does_not_make_install_start_cuda(name):
    script(
        """
        import bridges
        bridges.install()
        assert not fake.calls["cuInit"]
        """,
        CUDA_VISIBLE_DEVICES=name,
    )


def test_what_could_only_fail_later_is_refused_at_once():
    with pytest.raises(ValueError, match="ambiguous without a unit"):
        bridges.install(limit=8000)
    with pytest.raises(TypeError, match="Override its _take"):
        bridges.install(bridges.Pool())
    assert bridges.current_pool() is None
    assert bridges.install(limit="8000 B").snapshot().limit_bytes == 8000
