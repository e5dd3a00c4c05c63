import jax


class _Array:
    def __init__(self, nbytes):
        self._device, self.nbytes = jax.devices().device, nbytes
        self._ptr = self._device.take(nbytes)

    def block_until_ready(self):
        self._device.wait()
        return self

    def __del__(self):
        if hasattr(self, "_ptr"):
            self._device.give(self._ptr, self.nbytes)


def zeros(length, dtype):
    assert dtype == "float32"
    return _Array(4 * length)
