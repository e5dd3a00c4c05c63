import traceback
from types import SimpleNamespace

import jax


class ArrayImpl:
    __module__ = "jaxlib"

    def __init__(self, nbytes):
        self._device, self.nbytes = jax.devices().device, nbytes
        self._ptr = self._device.take(nbytes)
        stack = reversed(traceback.extract_stack())
        frames = [SimpleNamespace(file_name=f.filename, line_num=f.lineno) for f in stack]
        self.traceback = SimpleNamespace(frames=frames)
        jax.devices().arrays.add(self)

    def is_deleted(self):
        return False

    def devices(self):
        return {self._device}

    def unsafe_buffer_pointer(self):
        return self._ptr

    def on_device_size_in_bytes(self):
        return self.nbytes

    def block_until_ready(self):
        self._device.wait()
        return self

    def __del__(self):
        if hasattr(self, "_ptr"):
            self._device.give(self._ptr, self.nbytes)


def zeros(length, dtype):
    assert dtype == "float32"
    return ArrayImpl(4 * length)
