"""What tests on either driver share. `BRIDGES_TEST_DRIVER` says which one a process is on."""

import functools
import importlib
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import bridges
from bridges._arrays.pointers import address_of
from bridges._pool import device
from bridges._pool.pool import state_of

ROOT = Path(__file__).parent.parent
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
POOLS = ("cupy", "rmm", "torch", "driver", "direct")
CACHING_POOLS = POOLS[:-1]
FAKE = os.environ.get("BRIDGES_TEST_DRIVER") == "fake"
COMPILED = not device.__file__.endswith(".py")
MLIR = os.environ.get("BRIDGES_TEST_NUMBA") == "mlir"
NUMBA = "numba-cuda-mlir" if MLIR else "numba"
IMPORT_CUDA = "from numba_cuda_mlir import cuda" if MLIR else "from numba import cuda"
ACTIVATE = "import tests.fake; fake = tests.fake.activate()" if FAKE else "fake = None"
# PyTorch 2.13 and 2.14 log this line whenever `cudaMalloc` fails, also if their next try succeeds.
_TORCH_RETRY = re.compile(r"^\[W.*\] memory allocation failed with OOM on device .*\n", re.M)


def numba_cuda():
    return importlib.import_module("numba_cuda_mlir.cuda" if MLIR else "numba.cuda")


def run(*arguments, env=None, cwd=None, timeout=240):
    """Run Python in a new process, away from the checkout unless that is where bridges is."""
    paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(ROOT)]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **(env or {})}
    command = [sys.executable, "-P", *map(str, arguments)]
    return subprocess.run(
        command, env=env, cwd=cwd, capture_output=True, text=True, timeout=timeout
    )


def script(code, **env):
    """Run `code` on this process's kind of driver. It must exit with 0 and a silent stderr."""
    code = textwrap.dedent(code).replace("from numba import cuda", IMPORT_CUDA)
    if FAKE and "numba_cuda_mlir" not in code:  # That would take the stand-in for the real one.
        code = f"tests.fake.add_packages()\n{code}"
    quiet = {"NUMBA_CUDA_LOW_OCCUPANCY_WARNINGS": "0"}
    done = run("-c", f"{ACTIVATE}\n{code}", env=quiet | env)
    complaints = _TORCH_RETRY.sub("", done.stderr)
    assert (done.returncode, complaints) == (0, ""), done.stdout + done.stderr
    return done.stdout


def allocate(library, nbytes):
    """`nbytes` through one library's ordinary call."""
    if library == "numba":
        return numba_cuda().device_array(nbytes, np.uint8)
    if library == "helper":
        return bridges.device_array(nbytes, np.uint8)
    if library == "cupy":
        return importlib.import_module("cupy").ndarray(nbytes, np.uint8)
    if library == "torch":
        torch = importlib.import_module("torch")
        return torch.empty(nbytes, dtype=torch.uint8, device="cuda")
    if library == "jax":
        return (
            importlib.import_module("jax.numpy").zeros(nbytes // 4, "float32").block_until_ready()
        )
    if library == "rmm":
        rmm = importlib.import_module("rmm")
        return rmm.DeviceBuffer(size=nbytes, mr=rmm.mr.get_current_device_resource())
    device = importlib.import_module("cuda.core").Device()
    device.set_current()
    return device.allocate(nbytes, stream=getattr(device, "default_stream", None))


LIBRARIES = ("numba", "helper", "cupy", "rmm", "cuda.core")


class Exporter:
    """An array that knows nothing but the array interface."""

    def __init__(self, source, nbytes=8, **extra):
        self.source = source
        data = address(source), False
        interface = {"shape": (nbytes,), "typestr": "|u1", "data": data, "version": 3}
        self.__cuda_array_interface__ = interface | extra


def on_device(pool, number=0):
    return state_of(pool).on(number)


def address(thing):
    if hasattr(thing, "device_ctypes_pointer"):
        return thing.device_ctypes_pointer.value
    if hasattr(thing, "data_ptr"):
        return thing.data_ptr()
    if hasattr(thing, "handle"):
        return int(thing.handle)
    return getattr(thing, "data", thing).ptr


def peek(thing):
    """Its address, read in a way that does not count as the address leaving a Numba array."""
    return address_of(thing) if hasattr(thing, "gpu_data") else address(thing)


def fill(thing, value, nbytes):
    bridges.memory.memset(address(thing), value, nbytes)


def contents(thing, nbytes):
    """The distinct values among its first `nbytes` bytes."""
    host = np.empty(nbytes, np.uint8)
    bridges.memory.memcpy(host.ctypes.data, thing if type(thing) is int else address(thing), nbytes)
    return set(np.flatnonzero(np.bincount(host)).tolist())


def churn(pool, fake):
    """A little of everything that a pool does, with a check that nothing is reused early."""
    for nbytes in (KIB, 64 * KIB, 64 * KIB, 2 * MIB, 64 * KIB):
        block = pool.allocate(nbytes)
        assert not fake.races(block.ptr, nbytes)
        fake.run(block.ptr, nbytes, fake.new_stream(non_blocking=True))
        block.release()
    pool.trim()


def launch(fake, array, stream=0):
    """Pass `array` to a Numba kernel on the fake driver, and return that kernel's work."""
    cuda, ptr = numba_cuda(), peek(array)
    idle_kernel()[1, 1, cuda.external_stream(stream) if stream else 0](array)
    work = fake.work[-1]
    work.ptr, work.nbytes = ptr, getattr(array, "nbytes", None) or array.size
    return work


@functools.cache
def idle_kernel():
    kernel = numba_cuda().jit(lambda values: None)
    kernel.compile("(u1[::1],)")  # Compiling at a launch would leave its argument in a cycle.
    return kernel
