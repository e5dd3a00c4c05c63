import weakref

import tests.fake
from tests.fake.allocators import Slabs
from tests.fake.hardware import CARD_BYTES

driver = tests.fake.activate()
_STREAM = 0


class Device:
    """Its default allocator takes three quarters of the card at once, or as much as it can get."""

    local_hardware_id, platform = 0, "gpu"

    def __init__(self, options):
        self._in_use, self._peak, self._count, self._slabs = 0, 0, 0, None
        if options["allocator"] == "cuda_async":
            driver.thresholds[1] = 0
        else:
            self._slabs = Slabs(driver.allocate, driver.free)
            self._limit = CARD_BYTES * 3 // 4 if options.get("preallocate", True) else 0

    def take(self, nbytes):
        if self._slabs is None:
            ptr = driver.cuMemAllocFromPoolAsync(nbytes, 1, _STREAM)
        else:
            if self._limit and not self._slabs.reserved:
                self._limit = min(self._limit, driver.cards[0].free_bytes() // 512 * 512)
                self._slabs.give(self._slabs.take(self._limit))
            ptr = self._slabs.take(nbytes, None, self._limit)
        self._in_use += nbytes
        self._count += 1
        self._peak = max(self._peak, self._in_use)
        return ptr

    def give(self, ptr, nbytes):
        self._in_use -= nbytes
        if self._slabs is not None:
            return self._slabs.give(ptr)
        return driver.cuMemFreeAsync(ptr, _STREAM)

    def wait(self):
        """Only at a wait does the driver give back what is past its pool's threshold."""
        if self._slabs is None:
            driver.pools[0].trim(driver.thresholds[1])

    def memory_stats(self):
        limit = 0 if self._slabs is None else self._limit
        figures = {"bytes_in_use": self._in_use, "peak_bytes_in_use": self._peak}
        return figures | {"bytes_limit": limit, "num_allocs": self._count}


class _Backend(dict):
    """It is equal to its options."""

    def live_arrays(self):
        return list(self.arrays)

    def local_devices(self):
        return [self.device]


def make_c_api_client(plugin_name, options=None, distributed_client=None):
    driver.cuInit(0)
    driver.contexts.add(0)
    backend = _Backend(options)
    backend.device, backend.arrays = Device(options), weakref.WeakSet()
    return backend
