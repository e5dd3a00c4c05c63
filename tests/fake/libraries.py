"""Stand-ins for the parts of CuPy, RMM, cuda.core and Numba that call CUDA from compiled code."""

import contextlib
import gc
import sys
import threading
from types import SimpleNamespace

from tests.fake import kernels, nvml
from tests.fake.allocators import RmmSlabs, Slabs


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
        default_stream = SimpleNamespace(__cuda_stream__=lambda: (0, 1))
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
            buffer.stream = stream
            return buffer

        def __del__(self):
            self.memory_resource.deallocate(self.handle, self.size, stream=self.stream)

    vars(sys.modules["cuda.core"]).update(Device=Device, Buffer=Buffer)


def fake_numba(driver, module):
    module.driver.is_initialized, module.driver.initialization_error = False, None


class PlanCache(list):
    def clear(self):
        gc.collect()


def fake_cupy(driver, cupy):
    import cuda.bindings.driver

    cuda, thread = cupy.cuda, threading.local()
    base = cuda.stream._BaseStream

    class Stream(base):
        def __init__(self, non_blocking=False, ptr=None, foreign=None):
            self.ptr = driver.new_stream(non_blocking) if ptr is None else ptr
            self.device_id = driver.device() if ptr is None else -1
            self._foreign_stream_ref = foreign

        if hasattr(cuda.Stream, "from_external"):

            @classmethod
            def from_external(cls, stream):
                return cls(ptr=stream.__cuda_stream__()[1], foreign=stream)

        def __del__(self):
            if self.device_id >= 0:
                driver.cuStreamDestroy(self.ptr)

    class ExternalStream(base):
        def __init__(self, ptr):
            self.ptr, self.device_id = ptr, -1

    def use(stream):
        vars(thread)[driver.device()] = stream
        return stream

    def enter(stream):
        vars(thread).setdefault("before", []).append(current_stream())
        return use(stream)

    class Graph:
        def __init__(self, stream):
            self._handle = driver.cuStreamEndCapture(stream.ptr)

        def __del__(self):
            driver.cuGraphDestroy(self._handle)

    def current_stream(device=-1):
        return vars(thread).get(driver.device() if device < 0 else device, Stream.null)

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
            driver.start_runtime()
            nbytes += -nbytes % 512
            cache, shelf = self._caches[driver.device()], current_stream().ptr
            for last_resort in (gc.collect, None):
                with contextlib.suppress(MemoryError), driver.lock:
                    ptr = cache.take_or_trim(nbytes, shelf, self._limits[driver.device()])
                    break
                if last_resort is None:
                    raise cuda.memory.OutOfMemoryError(nbytes, cache.reserved)
                last_resort()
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

    Stream.null, Stream.ptds = Stream(ptr=0), Stream(ptr=2)
    base.use, base.__enter__ = use, enter
    base.__exit__ = lambda *_: use(thread.before.pop()) and None
    base.synchronize = lambda stream: driver.cuStreamSynchronize(stream.ptr)
    base.launch_host_func = lambda s, call, it: driver.run(0, 0, s.ptr, callback=lambda: call(it))
    base.begin_capture = lambda stream, mode=None: driver.cuStreamBeginCapture(stream.ptr, mode)
    base.end_capture = lambda stream: Graph(stream)
    cuda.Stream, cuda.ExternalStream = Stream, ExternalStream
    cuda.get_current_stream = current_stream
    cuda.MemoryPool, cuda.malloc_managed = MemoryPool, malloc_managed
    kernels.fake_exports(driver, cupy)
    cupy.fft.config.get_plan_cache = PlanCache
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
            self._cache = cache = RmmSlabs(upstream_mr.allocate, upstream_mr.deallocate)

            def allocate(nbytes, stream):
                with driver.lock:
                    ptr = cache.take(nbytes)
                    driver.note_taken(ptr, handle(stream))
                return ptr

            def deallocate(ptr, nbytes, stream):
                with driver.lock:
                    driver.note_freed(ptr, handle(stream))
                    cache.give(ptr, nbytes)

            super().__init__(allocate, deallocate)
            if initial_pool_size:
                cache.give(cache.take(initial_pool_size))

        def pool_size(self):
            return self._cache.reserved

        def __del__(self):
            if not sys.is_finalizing():
                if self._cache.reserved and any(w.callback and not w.done for w in driver.work):
                    driver.misuses.append("waited for a stream callback with the GIL held")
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
    "numba_cuda_mlir.descriptor": kernels.fake_mlir_launcher,
    "bridges._cuda.presence": fake_device_files,
    "bridges._cuda.processes": nvml.fake_looking,
    "cupy": fake_cupy,
    "rmm": fake_rmm,
    "pynvml": nvml.fake_nvml,
}
