"""Running numba-cuda's kernels on the host, one thread after another, from their real LLVM code.

The fake's memory is the host's, so such a kernel reads and writes the arrays that it is given.
"""

import contextlib
import ctypes
import itertools
import re

import llvmlite.binding as llvm
import numpy as np

from bridges._cuda import api

_REGISTERS = [f"{name}.{axis}" for name in ("tid", "ctaid", "ntid", "nctaid") for axis in "xyz"]
_READ = re.compile(r'call i32 @"?llvm\.nvvm\.read\.ptx\.sreg\.(\w+\.[xyz])"?\(\)')


@contextlib.contextmanager
def running_kernels(cuda):
    """Arguments may be arrays and 64-bit integers."""
    api.start()
    dispatcher, loaded, by_handle = cuda.dispatcher, {}, {}

    def launch(stream, config, function, *values):
        kernel = launching[-1]
        if kernel not in loaded:
            loaded[kernel] = _load(kernel)
        by_handle[int(api.call("cuKernelGetFunction", function.handle))] = kernel, len(values)
        run(kernel, config.grid, config.block, [getattr(it, "value", it) for it in values])

    def launch_shortly(function, *arguments):
        if function not in by_handle:
            return before[2](function, *arguments)
        (kernel, count), table = by_handle[function], arguments[-2]
        slots = (ctypes.POINTER(ctypes.c_int64) * count).from_address(table)
        run(kernel, arguments[:3], arguments[3:6], [slot[0] for slot in slots])
        return (0,)

    def run(kernel, blocks, threads, values):
        engine, entry = loaded[kernel]
        registers = (ctypes.c_int32 * 12).from_address(engine.get_global_value_address("sregs"))
        for block, thread in itertools.product(np.ndindex(blocks), np.ndindex(threads)):
            registers[:] = [*thread, *block, *threads, *blocks]
            entry(*[ctypes.c_int64(int(value)) for value in values])

    def prepare(kernel, *args):
        launching[:] = [kernel]
        return before[1](kernel, *args)

    launching = []
    before = dispatcher.launch, dispatcher._Kernel._prepare_args, api.quick.cuLaunchKernel
    api.quick.cuLaunchKernel = launch_shortly
    dispatcher.launch, dispatcher._Kernel._prepare_args = launch, prepare
    try:
        yield
    finally:
        dispatcher.launch, dispatcher._Kernel._prepare_args, api.quick.cuLaunchKernel = before


def _load(kernel):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine()
    module = llvm.parse_assembly("@sregs = global [12 x i32] zeroinitializer")
    for text in kernel._codelibrary.llvm_strs:
        text = re.sub(r"^target .*", "", _READ.sub(_read_register, text), flags=re.M)
        module.link_in(llvm.parse_assembly(f"{text}\n@sregs = external global [12 x i32]"))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine, ctypes.CFUNCTYPE(None)(engine.get_function_address(kernel.entry_name))


def _read_register(match):
    place = _REGISTERS.index(match[1])
    return f"load i32, i32* getelementptr ([12 x i32], [12 x i32]* @sregs, i32 0, i32 {place})"
