"""Asking the GPU whether any of a launch's guards has changed, before and after that launch.

Copying each guard to the host takes many times as long as the launch. So one small kernel looks at
them all, in the order of the launch's stream. The guards are copied only if it finds something.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from typing import Any

from bridges._checking.patterns import GUARD, Span
from bridges._cuda import api, memory
from bridges._cuda.context import Gpu

LONGEST_GUARD = 1024  # Each byte has a thread, and each guard a block of threads.
_ENTRY = struct.Struct("2Q")  # A guard's address and length.
_ANSWERS = ctypes.c_int64 * 2
# A launch has at most 32 KiB of arguments, of which each array takes more than its two entries.
_TABLE_BYTES = 32 << 10
_POINTERS = ctypes.c_void_p, ctypes.c_void_p
PTX = f"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry scan(.param .u64 table, .param .u64 answer) {{
    .reg .u64 %entry, %start, %length, %offset, %answer;
    .reg .u32 %guard, %thread, %value;
    .reg .pred %is_done;
    ld.param.u64 %entry, [table];
    mov.u32 %guard, %ctaid.x;
    mad.wide.u32 %entry, %guard, {_ENTRY.size}, %entry;
    ld.u64 %start, [%entry];
    ld.u64 %length, [%entry + 8];
    mov.u32 %thread, %tid.x;
    cvt.u64.u32 %offset, %thread;
    setp.ge.u64 %is_done, %offset, %length;
    @%is_done ret;
    add.u64 %start, %start, %offset;
    ld.u8 %value, [%start];
    setp.eq.u32 %is_done, %value, {GUARD & 0xFF};
    @%is_done ret;
    ld.param.u64 %answer, [answer];
    st.u64 [%answer], 1;
    ret;
}}
"""


def table_of(guards: list[Span]) -> bytes:
    return b"".join([_ENTRY.pack(guard.ptr, guard.nbytes) for guard in guards])


class Scan:
    """Make this before the launch, and `finish` it afterwards. The device must be `working()`."""

    def __init__(self, gpu: Gpu, stream: int, table: bytes) -> None:
        self._gpu, self._stream, self._count = gpu, stream, len(table) // _ENTRY.size
        self._function, self._spare = _prepared(gpu)
        try:
            self._address = self._spare.pop()
        except IndexError:
            self._address = memory.allocate_pinned(_TABLE_BYTES + ctypes.sizeof(_ANSWERS))
        ctypes.memmove(self._address, table, len(table))
        self._answers = _ANSWERS.from_address(self._address + _TABLE_BYTES)
        self._answers[:] = [0, 0]
        self._queue(0)

    def finish(self) -> tuple[bool, bool]:
        """Wait, and tell whether a guard had changed before the launch, and whether one has now."""
        self._queue(1)
        self._gpu.synchronize(self._stream)
        before, now = self._answers
        self._spare.append(self._address)
        return bool(before), bool(now)

    def _queue(self, number: int) -> None:
        if self._count:
            sizes = self._count, 1, 1, LONGEST_GUARD, 1, 1
            values = self._address, self._address + _TABLE_BYTES + 8 * number
            arguments = self._stream, (values, _POINTERS), 0
            api.call("cuLaunchKernel", self._function, *sizes, 0, *arguments)


@functools.cache
def _prepared(gpu: Gpu) -> tuple[Any, list[int]]:
    """The kernel, and the pinned buffers that no scan is using. A reset ends them all."""
    module = api.call("cuModuleLoadData", PTX.encode() + b"\0")
    return api.call("cuModuleGetFunction", module, b"scan"), []
