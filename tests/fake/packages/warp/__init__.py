"""As much of Warp as allocates, launches and captures. The real one is tested on a GPU."""

import contextlib
from types import SimpleNamespace

import tests.fake

driver = tests.fake.activate()
uint8 = "uint8"


class Stream:
    def __init__(self, device=None, cuda_stream=None):
        self.cuda_stream = cuda_stream or driver.new_stream()

    def __cuda_stream__(self):
        return 0, self.cuda_stream


class _Mempool:
    def allocate(self, nbytes):
        return driver.cuMemAllocFromPoolAsync(nbytes, 1, get_device().stream.cuda_stream)

    def deallocate(self, ptr, nbytes):
        driver.cuMemFreeAsync(ptr, 0)


class Device:
    is_cuda = is_primary = True
    ordinal, runtime = 0, SimpleNamespace(core=None)

    def __init__(self):
        driver.cuInit(0)
        driver.select(0)
        self.mempool_allocator, self.custom = _Mempool(), None
        self.stream, self.captures = Stream(), {}

    def get_allocator(self, pinned=False):
        return self.custom or self.mempool_allocator


_devices = []


def get_device():
    _devices[:] = _devices or [Device()]
    return _devices[0]


def set_cuda_allocator(allocator):
    get_device().custom = allocator


def set_mempool_access_enabled(target_device, peer_device, enable):
    pass


class array:
    ptr = None

    def __init__(self, nbytes):
        self.device, self.capacity = get_device(), nbytes
        self._allocator = self.device.get_allocator(pinned=False)
        self.ptr = self._allocator.allocate(nbytes)

    def zero_(self):
        return driver.run(self.ptr, self.capacity, self.device.stream.cuda_stream)

    def __del__(self):
        if self.ptr:
            self._allocator.deallocate(self.ptr, self.capacity)


def empty(shape, dtype):
    return array(shape)


@contextlib.contextmanager
def ScopedStream(stream):
    device = get_device()
    before, device.stream = device.stream, stream
    try:
        yield
    finally:
        device.stream = before


class ScopedCapture:
    def __enter__(self):
        self._stream = get_device().stream
        driver.cuStreamBeginCapture(self._stream.cuda_stream, 1)
        get_device().captures[self._stream] = self
        return self

    def __exit__(self, *_):
        del get_device().captures[self._stream]
        self.graph = driver.cuStreamEndCapture(self._stream.cuda_stream)
