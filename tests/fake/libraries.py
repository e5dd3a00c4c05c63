"""Stand-ins for the parts of CuPy, RMM, cuda.core and Numba that call CUDA from compiled code."""

import sys
import threading
from types import SimpleNamespace

from tests.fake import kernels, nvml
from tests.fake.hardware import Slabs


def fake_bindings(driver, cu):
    driver.bind(cu)


def fake_device_files(driver, presence):
    presence.DEVICE_FILES = driver.device_files()


def fake_core(driver, _):
    import cuda.bindings.driver  # noqa: F401

    class _SynchronousMemoryResource:
        pass

    class Device:
        compute_capability, name, uuid = (9, 0), "Fake GPU", "0"
        _resource = _SynchronousMemoryResource()

        def __init__(self, device=None):
            self.device_id = driver.device() if device is None else device

        @property
        def context(self):
            return SimpleNamespace(handle=driver.cuDevicePrimaryCtxRetain(self.device_id))

        @property
        def memory_resource(self):
            return self._resource

        @memory_resource.setter
        def memory_resource(self, resource):
            self._resource = resource

        def set_current(self):
            if driver.device(None) != self.device_id:
                driver.cuCtxPushCurrent(self.context.handle)

        def allocate(self, nbytes, *, stream):
            return self.memory_resource.allocate(nbytes, stream=stream)

    class Buffer:
        @classmethod
        def from_handle(cls, ptr, size, mr, stream):
            buffer = cls()
            buffer.handle, buffer.size, buffer.memory_resource = ptr, size, mr
            return buffer

        def __del__(self):
            self.memory_resource.deallocate(self.handle, self.size, stream=None)

    vars(sys.modules["cuda.core"]).update(Device=Device, Buffer=Buffer)


def fake_numba(driver, module):
    module.driver.is_initialized, module.driver.initialization_error = False, None


def fake_cupy(driver, cupy):
    import cuda.bindings.driver

    cuda, thread = cupy.cuda, threading.local()
    base = cuda.stream._BaseStream

    class Stream(base):
        def __init__(self, non_blocking=False, ptr=None):
            self.ptr = driver.new_stream(non_blocking) if ptr is None else ptr
            self.device_id = -1

        if hasattr(cuda.Stream, "from_external"):

            @classmethod
            def from_external(cls, stream):
                return cls(ptr=stream.__cuda_stream__()[1])

        def use(self):
            thread.stream = self

        def __enter__(self):
            self._before, thread.stream = current_stream(), self
            return self

        def __exit__(self, *_):
            thread.stream = self._before

    class Graph:
        def __init__(self, stream):
            self._handle = driver.cuStreamEndCapture(stream.ptr)

        def __del__(self):
            driver.cuGraphDestroy(self._handle)

    def current_stream(device=-1):
        return getattr(thread, "stream", Stream.null)

    class PooledMemory(cuda.memory.BaseMemory):
        def __del__(self):
            with driver.lock:
                self.cache.give(self.ptr, self.size, self.shelf)

    def malloc_managed(nbytes):
        ptr = driver.allocate(nbytes)
        driver.managed.add(ptr)
        return ptr

    class MemoryPool:
        def __init__(self, allocator=None):
            self._caches = [Slabs(allocator or driver.allocate, driver.free) for _ in driver.cards]
            self._limits = [0] * len(driver.cards)
            self._identity = "ManagedMemory" if allocator else "Memory"

        def malloc(self, nbytes):
            nbytes += -nbytes % 512
            cache, shelf = self._caches[driver.device()], current_stream().ptr
            try:
                with driver.lock:
                    ptr = cache.take_or_trim(nbytes, shelf, self._limits[driver.device()])
            except MemoryError:
                raise cuda.memory.OutOfMemoryError(nbytes, cache.reserved) from None
            memory = PooledMemory()
            memory.ptr, memory.size, memory.device_id = ptr, nbytes, driver.device()
            memory.cache, memory.shelf, memory.identity = cache, shelf, self._identity
            return cuda.MemoryPointer(memory, 0)

        def free_all_blocks(self, stream=None):
            with driver.lock:
                self._caches[driver.device()].trim()

        def used_bytes(self):
            return self._caches[driver.device()].used

        def total_bytes(self):
            return self._caches[driver.device()].reserved

        def free_bytes(self):
            cache = self._caches[driver.device()]
            return cache.reserved - cache.used

        def set_limit(self, size=None):
            self._limits[driver.device()] = size or 0

        def get_limit(self):
            return self._limits[driver.device()]

        def __del__(self):
            for cache in self._caches:
                cache.trim()

    Stream.null = Stream(ptr=0)
    base.begin_capture = lambda stream: driver.cuStreamBeginCapture(stream.ptr, None)
    base.end_capture = lambda stream: Graph(stream)
    cuda.Stream, cuda.get_current_stream = Stream, current_stream
    cuda.ExternalStream = lambda ptr: Stream(ptr=ptr)
    cuda.MemoryPool, cuda.malloc_managed = MemoryPool, malloc_managed
    kernels.fake_exports(driver, cupy)
    cupy.fft.config.get_plan_cache = dict
    cupy._default_memory_pool = MemoryPool()
    cuda.set_allocator(cupy._default_memory_pool.malloc)


def fake_rmm(driver, rmm):
    import cuda.bindings.driver  # noqa: F401

    mr, keep = rmm.mr, []

    def handle(stream):
        return stream.__cuda_stream__()[1]

    class Callbacks(mr.CallbackMemoryResource):
        def __init__(self, allocate, deallocate):
            keep.append((allocate, deallocate))  # C++ may call them while cycles are collected
            super().__init__(allocate, deallocate)

    class CudaMemoryResource(Callbacks):
        def __init__(self):
            super().__init__(lambda n, _: driver.allocate(n), lambda ptr, *_: driver.free(ptr))

    class ManagedMemoryResource(Callbacks):
        def __init__(self):
            super().__init__(
                lambda n, _: int(driver.cuMemAllocManaged(n, 1)), lambda ptr, *_: driver.free(ptr)
            )

    class PoolMemoryResource(Callbacks):
        def __init__(self, upstream_mr, initial_pool_size=None):
            self.upstream_mr = upstream_mr
            self._cache = cache = Slabs(upstream_mr.allocate, upstream_mr.deallocate)

            def allocate(nbytes, stream):
                with driver.lock:
                    ptr = cache.take_or_trim(nbytes)
                    driver.note_taken(ptr, handle(stream))
                return ptr

            def deallocate(ptr, nbytes, stream):
                with driver.lock:
                    driver.note_freed(ptr, handle(stream))
                    cache.give(ptr, nbytes)

            super().__init__(allocate, deallocate)

        def pool_size(self):
            return self._cache.reserved

        def __del__(self):
            if not sys.is_finalizing():
                self._cache.trim()

    class CudaAsyncViewMemoryResource(Callbacks):
        def pool_handle(self):
            return self._pool

        def __init__(self, pool):
            self._pool = pool
            super().__init__(
                lambda n, stream: driver.cuMemAllocFromPoolAsync(n, pool, handle(stream)),
                lambda ptr, _, stream: driver.cuMemFreeAsync(ptr, handle(stream)),
            )

    def initialize(pool_allocator=False, managed_memory=False, **_):
        for device in range(len(driver.cards)):
            resource = ManagedMemoryResource() if managed_memory else CudaMemoryResource()
            pooled = pool_allocator and device == 0
            mr.set_per_device_resource(device, PoolMemoryResource(resource) if pooled else resource)

    for kind in (
        CudaMemoryResource,
        ManagedMemoryResource,
        PoolMemoryResource,
        CudaAsyncViewMemoryResource,
    ):
        setattr(mr, kind.__name__, kind)
    mr.get_current_device_resource = lambda: mr.get_per_device_resource(driver.device())
    mr.set_current_device_resource = lambda new: mr.set_per_device_resource(driver.device(), new)
    rmm.rmm._initialize = initialize
    initialize()


FAKES = {
    "cuda.bindings.driver": fake_bindings,
    "cuda.core.texture": fake_core,
    "numba.cuda.cudadrv.driver": fake_numba,
    "numba_cuda_mlir.numba_cuda.cudadrv.driver": fake_numba,
    "numba.cuda.codegen": kernels.fake_loading,
    "numba.cuda.cudadrv.devicearray": kernels.fake_reading,
    "numba.cuda.dispatcher": kernels.fake_launching,
    "bridges._cuda.presence": fake_device_files,
    "cupy": fake_cupy,
    "rmm": fake_rmm,
    "pynvml": nvml.fake_nvml,
}
