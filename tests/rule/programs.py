"""Programs that work without bridges. Each returns what a user would notice of its run.

`python -m tests.rule.programs [--install] NAME [ARGUMENT...]` runs one, and prints that as JSON.
"""

import contextlib
import gc
import importlib
import json
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np

import bridges
from tests.rule import kit
from tests.support import FAKE, GIB, KIB, MIB, allocate, numba_cuda

LARGEST = 96 * MIB if FAKE else 4 * GIB
HOLD_LIMIT = 64 * MIB if FAKE else GIB


def start_torch():
    torch = importlib.import_module("torch")
    allocate("torch", MIB)
    return torch


def loose():
    return cupy.cuda.Stream(non_blocking=True)


def make_and_drop(sizes, stream):
    for nbytes in sizes:
        kit.touch(allocate("cupy", nbytes), stream.ptr)


def a_waiting_kernel_beside_cupy_arrays(known_as, with_torch):
    """The kernel's stream was current, is current in another thread, or only has an object."""
    torch = start_torch() if with_torch == "torch" else None
    side, sizes = loose(), kit.sizes(1000 if FAKE else 5000, 512, LARGEST)
    reserved = torch.cuda.memory_reserved if torch else cupy.get_default_memory_pool().total_bytes
    with ThreadPoolExecutor(1) as thread:
        if known_as == "current elsewhere":
            thread.submit(side.use).result()
        with side if known_as == "once current" else contextlib.nullcontext():
            flag = kit.Flag(side.ptr)
        marks = []
        for in_some_order in (sizes, sizes[::-1]):
            make_and_drop(in_some_order, cupy.cuda.Stream.null)
            marks.append(max(reserved(), cupy.get_default_memory_pool().total_bytes()))
        levels_off = marks[1] <= min(marks[0] + LARGEST + HOLD_LIMIT, 12 * LARGEST)
        return {"finishes": flag.lets_finish(0) and flag.set(), "levels off": levels_off}


def a_waiting_kernel_beside_another_blocking_stream():
    first, second, third = cupy.cuda.Stream(), cupy.cuda.Stream(), loose()
    earlier = [allocate("cupy", nbytes) for nbytes in (KIB, MIB, 64 * MIB)]
    with first:
        flag = kit.Flag(first.ptr)
    for stream in (second, third, second):
        with stream:
            make_and_drop(kit.sizes(500, 512, 64 * MIB), stream)
            earlier.pop()
    return {"finishes": flag.lets_finish(second.ptr) and flag.set()}


def a_receive_that_waits_for_our_result(with_torch):
    """This is how NCCL's `irecv` behaves, on a stream that no library tells of."""
    if with_torch == "torch":
        start_torch()
    flag = kit.Flag(kit.new_stream())
    most = 16 * MIB if FAKE else 256 * MIB
    growing = range(most // 32, most + 1, most // 32)
    make_and_drop([*growing, *kit.sizes(2000, 512, most)], cupy.cuda.Stream.null)
    for _ in range(20):
        kit.kernel()[1, 1](allocate("cupy", most))
    return {"finishes": flag.lets_finish(0) and flag.set()}


def a_loader_beside_a_training_step(with_torch):
    if with_torch == "torch":
        start_torch()
    cuda, side, kernel, kept = numba_cuda(), loose(), kit.kernel(), []
    with side:
        kernel[1, 1, cuda.external_stream(side.ptr)](table := allocate("cupy", MIB))
    make_and_drop([MIB, 32 * MIB], cupy.cuda.Stream.null)
    step = kit.Flag(0)

    def load():
        with side:
            make_and_drop(kit.sizes(2000, 512, 32 * MIB), side)
            for nbytes in (KIB, MIB, 32 * MIB):
                kept.append(allocate("numba", nbytes))
                kit.touch(kept[-1], side.ptr)
                for array in (kept[-1], table, allocate("cupy", nbytes)):
                    kernel[1, 1, cuda.external_stream(side.ptr)](array)

    kit.in_a_thread(load)
    return {"overlaps": step.lets_finish(side.ptr) and step.set()}


def temporaries_inside_defer_cleanup(with_torch):
    if with_torch == "torch":
        start_torch()
    cuda, flag = numba_cuda(), kit.Flag(kit.new_stream())
    nbytes = cuda.current_context().get_memory_info().total // 50
    with cuda.defer_cleanup():
        make_and_drop([nbytes] * 200, cupy.cuda.Stream.null)
        for _ in range(300):
            kit.touch(allocate("numba", MIB), 0)
        return {"finishes": flag.set()}


def a_library_captures_while_arrays_are_freed(mode, non_blocking):
    start_torch()
    stream, scratch = kit.new_stream(non_blocking == "non-blocking"), allocate("cupy", 8)
    side, sizes = loose(), kit.sizes(300, 512, 16 * MIB)

    def churn():
        with side:
            make_and_drop(sizes, side)

    churn()
    garbage = [allocate("cupy", nbytes) for nbytes in sizes]
    garbage.append(garbage)
    del garbage
    with kit.bare_capture(stream, int(mode)) as outcome:
        kit.touch(scratch, stream)
        kit.in_a_thread(churn)
        gc.collect()
    return outcome


def a_bare_capture_of_cupys_stream(mode):
    with loose() as stream:
        x = allocate("cupy", MIB)
        make_and_drop([MIB], stream) if FAKE else x * 2 + 1
        with kit.bare_capture(stream.ptr, int(mode)) as outcome:
            make_and_drop([MIB], stream) if FAKE else x * 2 + 1
    return outcome


def a_tensor_is_dropped_in_a_bare_capture():
    torch, handle = start_torch(), kit.new_stream()
    launch = kit.kernel()[1, 1, numba_cuda().external_stream(handle)]
    with torch.cuda.stream(torch.cuda.ExternalStream(handle)):
        tensors = [allocate("torch", MIB) for _ in range(2)]
        launch(tensors.pop())
        with kit.bare_capture(handle, 0) as outcome:
            launch(tensors.pop())
        allocate("torch", MIB)
    return outcome


def a_kernel_with_no_stream_in_pytorchs_capture():
    torch, tensor = start_torch(), allocate("torch", 8)
    for _ in range(2):
        kit.kernel()[1, 1](tensor)
    try:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            kit.kernel()[1, 1](tensor)
    except Exception as error:
        return {"is an error": bool(type(error))}
    return {"is an error": False}


def a_loader_beside_pytorchs_capture():
    torch, side, sizes = start_torch(), loose(), [4 * MIB] * 4000

    def load():
        with side:
            make_and_drop(sizes, side)

    kit.in_a_thread(load)
    tensor, graph = allocate("torch", 8), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kit.touch(tensor, torch.cuda.current_stream().cuda_stream)
        kit.in_a_thread(load)
    return {"stays small": cupy.get_default_memory_pool().total_bytes() <= 2 * HOLD_LIMIT}


def arrays_are_dropped_in_a_stream_callback(with_torch):
    if with_torch == "torch":
        start_torch()
    side = loose()
    arrays = [allocate("cupy", nbytes) for nbytes in kit.sizes(300, 512, 16 * MIB)]
    with side:
        arrays += [allocate("cupy", 200 * MIB)]
    side.launch_host_func(list.clear, arrays)
    side.synchronize()
    make_and_drop([200 * MIB], cupy.cuda.Stream.null)
    return {"left": len(arrays), "misuses": kit.fake.misuses if FAKE else []}


# The rest need a GPU.


@contextlib.contextmanager
def temporaries_in_a_thread(with_numba):
    stop = threading.Event()

    def churn():
        numba_cuda().current_context()
        with loose():
            while not stop.is_set():
                for nbytes in (KIB, MIB, 40 * MIB):
                    cupy.ones(nbytes, "u1")
                    if with_numba:
                        cupy.asarray(allocate("numba", nbytes)).fill(1)

    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(churn)
        try:
            yield
        finally:
            stop.set()
    done.result()


def jax_captures_beside_temporaries(calls):
    import jax
    import jax.numpy as jnp

    @jax.jit
    def model(x, w):
        for _ in range(4):
            x = x @ w
            x = x / jnp.abs(x).max()
        return x

    w = jnp.eye(64, dtype=jnp.complex64) * 1j
    inputs = [jnp.full((64, 64), 1 + number, jnp.complex64) for number in range(64)]
    model(inputs[0], w).block_until_ready()
    sys.setswitchinterval(1e-4)
    wrong, recent = 0, []
    with temporaries_in_a_thread(with_numba=True):
        for number in range(int(calls)):
            recent = [model(inputs[number % 64], w), *recent[: number % 7]]
            if number % 100 == 0:
                wrong += not np.allclose(recent[0], 1, atol=1e-2)
        recent[0].block_until_ready()
    return {"wrong": wrong}


def cuda_core_builds_graphs_beside_temporaries():
    from cuda.core import Device

    (device := Device()).set_current()
    total = cupy.zeros(8, "u1")
    view = numba_cuda().as_cuda_array(total)
    view.stream = 0
    sys.setswitchinterval(1e-4)
    with temporaries_in_a_thread(with_numba=False):
        for _ in range(250):
            builder = device.create_graph_builder().begin_building()
            kit.kernel()[1, 1, numba_cuda().external_stream(int(builder.stream.handle))](view)
            graph = builder.end_building().complete()
            builder.close()
            graph.launch(device.default_stream)
    return int(total[0])


def outputs_of_compiled_graphs_go_to_a_side_stream():
    torch, side = start_torch(), loose()
    launch = kit.kernel()[1, 1, numba_cuda().external_stream(side.ptr)]
    first = torch.compile(lambda x: (x + 1, x + 2), mode="reduce-overhead")
    branches = [
        torch.compile(f, mode="reduce-overhead") for f in (lambda x: x * 2, lambda x: x * 3)
    ]
    results = []
    for step in range(10):
        torch.compiler.cudagraph_mark_step_begin()
        kept, dropped = first(torch.full((MIB,), step, dtype=torch.uint8, device="cuda"))
        launch(dropped), launch(kept)
        side.synchronize()
        del dropped
        results.append(int(branches[step > 4 and step % 2](kept)[0]))
        del kept
    torch.compiler.reset()  # Its graphs would otherwise complain as Python exits.
    return results


def a_thread_allocates_and_then_calls_the_driver():
    def work():
        return kit.driver.cuCtxGetDevice()[0].name if len(allocate("cupy", 3 * MIB)) else None

    with ThreadPoolExecutor(1) as thread:
        return [thread.submit(work).result()]


def main(*arguments):
    warnings.simplefilter("ignore")
    if arguments[0] == "--install":
        bridges.install()
        arguments = arguments[1:]
    kit.start()
    kit.kernel()
    print(json.dumps(globals()[arguments[0]](*arguments[1:])))


if __name__ == "__main__":
    main(*sys.argv[1:])
