"""No early reuse, shown on the fake driver, which finishes work only when told to."""

import gc
import threading
import weakref
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
import rmm

import bridges
from bridges import memory
from bridges._cuda.streams import Stream
from bridges._pool.held import MOST_READY, WAIT_BLOCKS
from tests.support import KIB, LIBRARIES, MIB, address, allocate, launch, on_device, peek

pytestmark = pytest.mark.fake
SIZES = [KIB, MIB // 2, 32 * MIB]  # Many to a batch, two to a batch, and past the limit.


def is_reused_early(fake, ptr, nbytes, library="cupy", stream=0):
    """Whether a run of new arrays meets that memory while other streams' work is pending on it."""
    ready_on = None if library in ("numba", "helper") else stream
    kept = []  # Without these, one free block could serve every request.
    for count in range(300 if nbytes < MIB else 12):
        taker = allocate(library, nbytes)
        if [work for work in fake.races(peek(taker), nbytes, ready_on) if work.ptr == ptr]:
            return True
        if count >= 200:
            kept.append(taker)
        del taker
    return False


def rmm_stream(handle):
    return rmm.pylibrmm.stream.Stream(Stream(handle))


@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("allocates", ["numba", "cupy", "rmm"])
@pytest.mark.parametrize("frees", LIBRARIES[:4])
def test_a_block_under_a_kernel_is_not_reused(caching_pool, fake, frees, allocates, nbytes):
    def races():
        array = allocate(frees, nbytes)
        ptr = launch(fake, array, fake.new_stream(non_blocking=True)).ptr
        del array
        return is_reused_early(fake, ptr, nbytes, allocates)

    bridges.install(hold_limit="16MiB")
    assert not races()
    fake.finish()
    bridges.install(stream_safe=False)
    bridges.trim()
    assert races(), "the test cannot see a race"


@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("kind", ["default", "blocking", "per-thread"])
@pytest.mark.parametrize("frees", ["numba", "cupy", "rmm"])
def test_a_new_numba_array_is_ready_on_every_stream(caching_pool, fake, frees, kind, nbytes):
    bridges.install(hold_limit="16MiB")
    array = allocate(frees, nbytes)
    ptr = launch(fake, array, {"default": 0, "per-thread": 2}.get(kind, fake.new_stream())).ptr
    del array
    assert not is_reused_early(fake, ptr, nbytes, "numba")


@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_so_it_is_after_a_cupy_array_that_only_a_blocking_stream_has_used(fake, name):
    bridges.install(name)
    ptr = address(array := allocate("cupy", 32 * MIB))
    fake.run(ptr, 32 * MIB, fake.new_stream())  # In CuPy alone, the default stream would wait.
    del array
    assert not is_reused_early(fake, ptr, 32 * MIB, "numba")


def test_so_it_is_if_another_thread_frees_a_tensor_while_we_take_it(fake, monkeypatch):
    bridges.install("torch")
    tensors = [allocate("torch", 4 * MIB)]
    ptr, cache = address(tensors[0]), __import__("torch")._C.caches[0]

    def free_and_take(*arguments, take=cache.take_or_trim):
        if tensors:
            fake.run(ptr, 4 * MIB)
            tensors.clear()
        return take(*arguments)

    monkeypatch.setattr(cache, "take_or_trim", free_and_take)
    assert peek(allocate("numba", 4 * MIB)) != ptr


LEAKS = {
    "the array interface": lambda array: array.__cuda_array_interface__,
    "the interface of a slice": lambda array: array[::2].__cuda_array_interface__,
    "a slice's pointer": lambda array: array[1:][1:].device_ctypes_pointer,
    "device_pointer": lambda array: array.gpu_data.device_pointer,
    "device_pointer_value": lambda array: array.gpu_data.device_pointer_value,
    "an IPC handle": lambda array: array.get_ipc_handle(),
    "to_cupy": bridges.to_cupy,
    "to_cupy of a slice": lambda array: bridges.to_cupy(array[1:]),
    "to_torch": bridges.to_torch,
    "a view's interface": lambda array: bridges.to_numba(array).__cuda_array_interface__,
    "uninstall": lambda array: bridges.install(bridges.uninstall() or array.pool),
}


@pytest.mark.parametrize("nbytes", SIZES)
@pytest.mark.parametrize("leak", LEAKS)
def test_a_numba_array_whose_address_has_left_may_be_on_any_stream(fake, leak, nbytes):
    pool = bridges.install("cupy", hold_limit="16MiB")
    array = allocate("numba", nbytes)
    array.pool, ptr = pool, launch(fake, array).ptr
    fake.finish()
    LEAKS[leak](array)
    fake.run(ptr, nbytes, fake.new_stream(non_blocking=True))
    del array
    assert not is_reused_early(fake, ptr, nbytes, "numba")


def test_so_may_a_cupy_array_under_to_torch_and_a_block_that_the_user_took(fake):
    pool = bridges.install("cupy")
    tensor, block = bridges.to_torch(allocate("cupy", MIB)), pool.allocate(MIB)
    ptrs = [address(tensor), block.ptr, memory.malloc(MIB)]
    for ptr in ptrs:
        fake.run(ptr, MIB, fake.new_stream(non_blocking=True))
    del tensor
    block.release()
    memory.free(ptrs[-1])
    for library in ("cupy", "numba"):
        assert not any(is_reused_early(fake, ptr, MIB, library) for ptr in ptrs)


@pytest.mark.parametrize("fast", [True, False])
def test_launches_copies_slices_and_views_do_not_count_as_its_leaving(fake, cuda, fast):
    bridges.install("cupy", fast_launch=fast)
    unknown = fake.run(0, 0, fake.new_stream(non_blocking=True))
    for _ in range(2 * WAIT_BLOCKS):
        array = cuda.to_device(np.zeros(64, np.uint8))
        works = [launch(fake, each) for each in (array, array[1:], bridges.to_numba(array))]
        array.reshape(8, 8).copy_to_host()
        fake.finish(works)
    bridges.holders()
    assert not unknown.done and not on_device(bridges.current_pool()).held.awaited.nbytes > 32 * KIB


COPIES = {
    "to the device": lambda array, s: array.copy_to_device(np.zeros(array.size, "u1"), s),
    "to the host": lambda array, s: array[1:].copy_to_host(stream=s),
    "from it": lambda array, s: allocate("numba", array.size).copy_to_device(array, s),
    "by address": lambda array, s: memory.memset_async(peek(array), 0, 1, s),
}


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("library", ["numba", "cupy"])
def test_a_block_under_a_copy_is_not_reused(fake, cuda, library, copy):
    bridges.install("cupy")
    array, stream = bridges.to_numba(allocate(library, KIB)), fake.new_stream(non_blocking=True)
    ptr = fake.run(peek(array), KIB, stream).ptr  # The fake's own copies end at once.
    COPIES[copy](array, cuda.external_stream(stream))
    del array
    assert not is_reused_early(fake, ptr, KIB, library)


def test_a_copy_may_be_on_a_stream_of_another_device(fake, cuda):
    bridges.install("cupy")
    with cuda.gpus[1]:
        array = cuda.to_device(np.arange(4), stream=cuda.stream())
    assert array.copy_to_host().tolist() == [0, 1, 2, 3]


def test_numba_keeps_no_copy_of_an_address_for_a_launch_that_we_cannot_read(fake, cuda):
    class Unwrap:
        def prepare_args(self, kind, value, **_):
            return kind, getattr(value, "array", value)

    bridges.install("cupy")
    kernel = cuda.jit("(u1[::1],)", extensions=[Unwrap()])(lambda values: None)
    array, stream = allocate("numba", MIB), fake.new_stream(non_blocking=True)
    kernel[1, 1](array)
    fake.finish()
    kernel[1, 1, cuda.external_stream(stream)](
        SimpleNamespace(array=array, _numba_type_=array._numba_type_)
    )
    ptr = fake.run(peek(array), MIB, stream).ptr
    del array
    gc.collect()
    assert not is_reused_early(fake, ptr, MIB, "numba")


def test_a_block_is_found_by_its_address_if_need_be(fake):
    bridges.install("cupy")
    owner = allocate("cupy", MIB)
    view = bridges.device_array_from_ptr(address(owner) + 64, 8, "u1")
    ptr = launch(fake, view, fake.new_stream(non_blocking=True)).ptr
    del owner, view
    assert not is_reused_early(fake, ptr, MIB)


@pytest.mark.parametrize("convert", [lambda array: array, bridges.to_numba])
@pytest.mark.parametrize("nbytes", [KIB, 32 * MIB])
@pytest.mark.parametrize("library", ["cupy", "rmm"])
def test_every_launch_on_another_stream_waits_for_the_last_owner(fake, library, nbytes, convert):
    bridges.install("cupy")
    ptr = address(first := allocate(library, nbytes))
    earlier = fake.run(ptr, nbytes)
    del first
    array = allocate(library, nbytes)
    assert address(array) == ptr
    for _ in range(2):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            assert earlier in launch(fake, convert(array), stream.ptr).after
    assert not fake.host_waits


def test_so_does_a_view_for_cupy_or_pytorch(fake):
    import torch

    bridges.install("cupy", hold_limit="16MiB")
    home = rmm_stream(handle := fake.new_stream(non_blocking=True))
    resource = rmm.mr.get_current_device_resource()
    first = rmm.DeviceBuffer(size=MIB, stream=home, mr=resource)
    earlier = fake.run(first.ptr, MIB, handle)
    del first
    buffer = rmm.DeviceBuffer(size=MIB, stream=home, mr=resource)
    assert buffer.ptr == earlier.ptr
    with cupy.cuda.Stream(non_blocking=True) as cupys, torch.cuda.stream(torch.cuda.Stream()):
        bridges.to_cupy(buffer), bridges.to_torch(buffer)
        assert earlier in fake.on_stream(cupys.ptr)
        assert earlier in fake.on_stream(torch.cuda.current_stream().cuda_stream)


def test_that_wait_is_not_for_a_kernel_that_came_after_the_last_owner(fake):
    bridges.install("cupy")
    flag = allocate("cupy", 4)
    on_default = fake.run(0, 0)
    with cupy.cuda.Stream(non_blocking=True) as home:
        allocate("cupy", MIB)
        reused = allocate("cupy", MIB)
        on_home = launch(fake, reused, home.ptr)
    with cupy.cuda.Stream(non_blocking=True) as other:
        for array in (flag, reused):
            assert not {on_default, on_home} & launch(fake, array, other.ptr).after


@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("name", ["cupy", "rmm", "driver"])
def test_a_free_of_rmms_is_in_the_order_of_the_stream_named_with_it(fake, name, safe):
    bridges.install(name, stream_safe=safe, hold_limit="16MiB")
    resource, handle = rmm.mr.get_current_device_resource(), fake.new_stream(non_blocking=True)
    ptr = resource.allocate(MIB, rmm_stream(0))
    fake.run(ptr, MIB, handle)
    resource.deallocate(ptr, MIB, rmm_stream(handle))
    again = resource.allocate(MIB, rmm_stream(handle))
    resource.deallocate(again, MIB, rmm_stream(handle))
    assert again == ptr
    fake.cuStreamDestroy(handle)
    assert not is_reused_early(fake, ptr, MIB, "cupy")
    assert not (safe and is_reused_early(fake, ptr, MIB, "numba"))


def test_that_does_not_lose_a_kernel_on_the_stream_that_it_was_made_on(fake):
    bridges.install("cupy", hold_limit="16MiB")
    resource, other = rmm.mr.get_current_device_resource(), fake.new_stream(non_blocking=True)
    with cupy.cuda.Stream(non_blocking=True):  # Otherwise the default stream would be a guess.
        ptr = resource.allocate(MIB, rmm_stream(0))
        launch(fake, bridges.device_array_from_ptr(ptr, MIB, "u1"))
        resource.deallocate(ptr, MIB, rmm_stream(other))
    again = resource.allocate(MIB, rmm_stream(other))
    resource.deallocate(again, MIB, rmm_stream(other))
    assert again != ptr


def test_a_cupy_array_from_before_install_is_not_reused_early_either(fake):
    early = allocate("cupy", MIB)
    bridges.install("cupy")
    ptr = fake.run(address(early), MIB).ptr
    del early
    assert not is_reused_early(fake, ptr, MIB, "numba")


def test_managed_memory_waits_for_its_home_stream_too(fake):
    cupy.cuda.set_allocator(cupy.cuda.MemoryPool(cupy.cuda.malloc_managed).malloc)
    bridges.install("cupy")
    for _ in range(5):
        array = allocate("cupy", 2 * MIB)
        assert not fake.races(address(array), 2 * MIB)
        fake.run(address(array), 2 * MIB)
        del array


def test_tiny_blocks_do_not_pile_up(caching_pool, fake):
    arrays = [allocate("helper", 1 + index % 7) for index in range(MOST_READY + 1000)]
    del arrays
    assert on_device(caching_pool).held.count() <= MOST_READY


def test_defer_cleanup_keeps_numbas_arrays_and_no_others(pool, cuda):
    bridges.install(hold_limit="1MiB")
    with cuda.defer_cleanup():
        with cuda.defer_cleanup():
            numbas = {address(allocate("numba", 2 * MIB)) for _ in range(5)}
        numbas |= {address(allocate("numba", 2 * MIB)) for _ in range(10)}
        cupys = {address(allocate("cupy", 2 * MIB)) for _ in range(5)}
        assert (len(numbas), len(cupys), bridges.snapshot().held_bytes) == (15, 1, 30 * MIB)
    allocate("numba", 2 * MIB)
    assert bridges.snapshot().held_bytes == 0


def test_without_stream_safety_no_free_waits_or_records_a_fence(caching_pool, fake):
    bridges.install(stream_safe=False)
    fake.run(0, 0)
    fake.calls.clear()
    for nbytes in SIZES * 5:
        launch(fake, bridges.to_numba(allocate("rmm", nbytes)))
        address(allocate("numba", nbytes))
    assert not fake.host_waits and not fake.calls["cuEventQuery"]


def test_blocks_come_from_and_go_back_to_their_own_device(pool, cuda, fake):
    with cuda.gpus[1]:
        arrays = [
            allocate(library, 100 * MIB) for library in ("numba", "helper", "cupy", "cuda.core")
        ]
        assert all(fake.cards[1].around(address(array)) for array in arrays)
    assert (bridges.snapshot(1).live_bytes, bridges.snapshot().live_bytes) == (400 * MIB, 0)
    arrays.pop()  # with the other device current
    thread = threading.Thread(target=arrays.clear)  # and with none
    thread.start()
    thread.join()
    bridges.trim()
    assert (bridges.snapshot(1).reserved_bytes, fake.device()) == (0, 0)


def test_a_kernel_on_another_device_holds_a_block_too(cuda, fake):
    bridges.install("cupy")
    array = allocate("numba", KIB)
    with cuda.gpus[1]:
        ptr = launch(fake, array).ptr
    del array
    assert not is_reused_early(fake, ptr, KIB, "numba")


def test_turning_safety_off_keeps_the_promise_for_earlier_frees(caching_pool, fake):
    array = allocate("numba", KIB)
    ptr = launch(fake, array, fake.new_stream(non_blocking=True)).ptr
    del array
    bridges.install(stream_safe=False)
    assert not is_reused_early(fake, ptr, KIB, "numba")


@pytest.mark.parametrize("freed", ["while off", "uninstalled", "when on again"])
def test_turning_safety_on_again_covers_what_was_done_without_it(caching_pool, fake, freed):
    name = caching_pool.snapshot().pool
    bridges.install(stream_safe=False)
    arrays = [allocate("numba", MIB)]
    ptr = launch(fake, arrays[0], fake.new_stream(non_blocking=True)).ptr
    if freed != "when on again":
        arrays.clear()
    if freed == "uninstalled":
        bridges.uninstall()
    bridges.install(name, stream_safe=True)
    arrays.clear()
    assert not is_reused_early(fake, ptr, MIB, "numba")


def test_a_pinned_tensor_outlasts_its_kernel(fake):
    import torch

    bridges.install()
    tensor = torch.empty(64, dtype=torch.uint8, pin_memory=True)
    storage = weakref.ref(tensor.untyped_storage())
    launch(fake, allocate("torch", 64))
    launch(fake, tensor, fake.new_stream(non_blocking=True))
    del tensor
    assert storage() is not None
    fake.finish()
    bridges.snapshot()
    assert storage() is None
