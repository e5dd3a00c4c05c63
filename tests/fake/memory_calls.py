"""The fake driver's functions for memory."""

import ctypes

from tests.fake.hardware import CARD_BYTES, INVALID_VALUE, NOT_FOUND, Refusal


class MemoryCalls:
    def cuMemGetInfo(self):
        return self.cards[self._current()].free_bytes(), CARD_BYTES

    def cuMemAlloc(self, nbytes):
        self._current()
        return self.cu.CUdeviceptr(self.allocate(nbytes))

    def cuMemAllocManaged(self, nbytes, flags):
        ptr = self.cuMemAlloc(nbytes)
        self.managed.add(int(ptr))
        return ptr

    def cuMemHostAlloc(self, nbytes, flags):
        self.refuse_if_strict()
        return self.host.allocate(nbytes)

    def cuMemHostGetDevicePointer(self, ptr, flags):
        return self.cu.CUdeviceptr(ptr)

    def cuMemFree(self, ptr):
        self.free(int(ptr))

    def cuMemFreeHost(self, ptr):
        self.free(int(ptr))

    def cuDeviceGetDefaultMemPool(self, device):
        return self.cu.CUmemoryPool(device + 1)

    def cuDeviceGetMemPool(self, device):
        return self.cu.CUmemoryPool(self.current_pools[device])

    def cuMemPoolSetAccess(self, pool, descriptions, count):
        self.peers[int(pool)] |= {description.location.id for description in descriptions}

    def cuMemPoolSetAttribute(self, pool, attribute, value):
        self.refuse_if_strict()
        if "THRESHOLD" in attribute.name:
            self.thresholds[int(pool)] = int(value)
        if "HIGH" in attribute.name:
            self.pools[int(pool) - 1].most_used = self.pools[int(pool) - 1].used

    def cuMemPoolGetAttribute(self, pool, attribute):
        self.refuse_if_strict()
        cache = self.pools[int(pool) - 1]
        if "THRESHOLD" in attribute.name:
            return self.thresholds[int(pool)]
        if "RESERVED" in attribute.name:
            return cache.reserved
        return cache.most_used if "HIGH" in attribute.name else cache.used

    def cuMemPoolTrimTo(self, pool, keep):
        cache = self.pools[int(pool) - 1]
        cache.most_used = max(cache.most_used, cache.reserved)  # The real mark rises like this too.
        cache.trim()

    def cuMemAllocFromPoolAsync(self, nbytes, pool, stream):
        ptr = self.pools[int(pool) - 1].take_or_trim(nbytes)
        self.pool_blocks[ptr] = int(pool) - 1, nbytes
        self.note_taken(ptr, stream)
        return ptr

    def cuMemFreeAsync(self, ptr, stream):
        if ptr not in self.pool_blocks:
            self.misuses.append(f"freed {ptr:#x} twice")
            raise Refusal(INVALID_VALUE)
        device, nbytes = self.pool_blocks.pop(ptr)
        self.note_freed(ptr, stream)
        self.pools[device].give(ptr, nbytes)

    def note_freed(self, ptr, stream):
        self._use(stream)
        self.wait_for(stream, set())
        self._freed_behind[ptr] = self.on_stream(stream)

    def note_taken(self, ptr, stream):
        self._use(stream)
        self.wait_for(stream, self._freed_behind.pop(ptr, set()))

    def _find(self, ptr):
        for device, space in enumerate((*self.cards, self.host)):
            if extent := space.around(int(ptr)):
                return device, *extent
        return None

    def cuPointerGetAttributes(self, count, attributes, ptr):
        device, start, nbytes = self._find(ptr) or (None, 0, 0)
        on_host, managed = device == len(self.cards), start in self.managed
        is_mapped = start in self.pool_blocks or start in self.unexportable
        values = {
            "MEMORY_TYPE": 0 if device is None else 1 if on_host else 2,
            "IS_MANAGED": managed,
            "DEVICE_ORDINAL": 0 if on_host else device or 0,
            "RANGE_START_ADDR": start,
            "RANGE_SIZE": nbytes,
            "BUFFER_ID": 0 if device is None else (*self.cards, self.host)[device].ids[start],
            "IS_LEGACY_CUDA_IPC_CAPABLE": not (managed or on_host or is_mapped),
        }
        return [values[a.name.removeprefix("CU_POINTER_ATTRIBUTE_")] for a in attributes]

    def cuMemGetAddressRange(self, ptr):
        if not (found := self._find(ptr)):
            raise Refusal(NOT_FOUND)
        return found[1:]

    def cuIpcGetMemHandle(self, ptr):
        return self.cu.CUipcMemHandle()

    def cuIpcOpenMemHandle(self, handle, flags):
        return self.cu.CUdeviceptr(1 << 40)

    def cuIpcCloseMemHandle(self, ptr):
        pass

    def cuMemsetD8(self, ptr, value, nbytes, stream=0):
        ctypes.memset(int(ptr), value, nbytes)

    def cuMemsetD16Async(self, ptr, value, count, stream):
        if int(ptr) % 2:
            raise Refusal(INVALID_VALUE)
        ctypes.memmove(int(ptr), value.to_bytes(2, "little") * count, 2 * count)

    def cuMemcpy(self, dst, src, nbytes, stream=0):
        ctypes.memmove(int(dst), int(src), nbytes)

    cuMemsetD8Async = cuMemsetD8
    cuMemcpyAsync = cuMemcpyHtoD = cuMemcpyDtoH = cuMemcpyDtoD = cuMemcpy
    cuMemcpyHtoDAsync = cuMemcpyDtoHAsync = cuMemcpyDtoDAsync = cuMemcpy

    def cuMemcpyPeerAsync(self, dst, dst_context, src, src_context, nbytes, stream):
        if (self._find(dst)[0], self._find(src)[0]) != (int(dst_context) - 1, int(src_context) - 1):
            raise Refusal(INVALID_VALUE)
        self.cuMemcpy(dst, src, nbytes)
