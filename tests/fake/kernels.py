"""numba-cuda's kernels are really compiled. Loading one is faked, and a launch only queues work."""

import itertools
import sys
from types import SimpleNamespace

import numpy as np

_handles = itertools.count(1 << 30, 64)


def fake_loading(driver, codegen):
    def get_cufunc(library):
        device = codegen.devices.get_context().device.id
        if device not in library._cufunc_cache:
            handle = next(_handles)
            attributes = SimpleNamespace(max_threads_per_block=1024)
            kernel = SimpleNamespace(handle=handle, attributes=attributes)
            module = SimpleNamespace(initialized=True)
            function = SimpleNamespace(handle=handle, kernel=kernel, module=module)
            function.attrs = SimpleNamespace(regs=40)
            library._cufunc_cache[device] = function
        return library._cufunc_cache[device]

    codegen.CUDACodeLibrary.get_cufunc = get_cufunc


def fake_launching(driver, dispatcher):
    dispatcher.launch = lambda stream, config, kernel, *values: driver.launch(stream.handle)


def fake_reading(driver, devicearray):
    """cuda.core asks CUDA which device an array interface's memory is on."""
    real = devicearray.StridedMemoryView

    class Meta(type):
        def __getattr__(cls, name):
            return getattr(real, name)

        def __instancecheck__(cls, thing):
            return isinstance(thing, real)

    class StridedMemoryView(metaclass=Meta):
        @staticmethod
        def from_cuda_array_interface(array, stream_ptr):
            interface = array.__cuda_array_interface__ | {"version": 3}
            on_host = SimpleNamespace(__array_interface__=interface)
            return real.from_array_interface(on_host)

    devicearray.StridedMemoryView = StridedMemoryView


def dlpack_of(array, ptr, options):
    layout = array.__cuda_array_interface__ | {"data": (ptr or 8, False)}
    on_host = np.asarray(SimpleNamespace(__array_interface__=layout, keeps=array))
    return on_host.__dlpack__(**options)


def fake_exports(driver, cupy):
    """CuPy's own exports call CUDA. The fake's memory is the host's, so NumPy can export it."""

    def interface(array):
        stream = cupy.cuda.get_current_stream().ptr or 1
        strides = None if array.flags.c_contiguous else array.strides
        layout = {"shape": array.shape, "strides": strides, "typestr": array.dtype.str}
        return layout | {"data": (array.data.ptr * bool(array.size), False), "stream": stream}

    def export(array, *, stream=None, **options):
        if stream != -1:
            driver.link(cupy.cuda.get_current_stream().ptr, stream or 0)
        return dlpack_of(array, array.data.ptr, options)

    cupy.ndarray.__cuda_array_interface__ = property(lambda a: interface(a) | {"version": 3})
    cupy.ndarray.__dlpack__ = export
    cupy.ndarray.__dlpack_device__ = lambda array: (2, array.data.device_id)


def fake_mlir_launcher(driver, descriptor):
    """Like the compiled one, it reads each array's interface, and may choose the stream."""

    class LaunchConfiguration:
        def __init__(self, dispatcher, grid, block, stream, shared, cluster):
            if not (stream is None or isinstance(stream, int) or hasattr(stream, "ptr")):
                raise TypeError(f"Unsupported stream type {type(stream)}.")
            self._stream = getattr(stream, "ptr", stream)

        def __call__(self, *arguments, _dispatch_token):
            stream, packages = self._stream, {type(it).__module__ for it in arguments}
            if stream is None and "torch" in packages:
                stream = sys.modules["torch"].cuda.current_stream().cuda_stream
            elif stream is None and "cupy" in packages:
                stream = sys.modules["cupy"].cuda.get_current_stream().ptr
            values = [getattr(it, "__cuda_array_interface__", it) for it in arguments]
            driver.last_mlir_launch = _dispatch_token, [(type(it), it) for it in values]
            driver.run(0, 0, stream or 0)

    descriptor.LaunchConfiguration = LaunchConfiguration
