"""Asking the GPU whether any of a launch's guards has changed, before and after that launch.

Copying each guard to the host takes many times as long as the launch. So one small kernel looks at
them all, in the order of the launch's stream. The guards are copied only if it finds something.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections import defaultdict
from typing import Any

from bridges._checking.patterns import GUARD, Span
from bridges._cuda import api, memory
from bridges._cuda.context import Gpu

_LONGEST_GUARD = 1024  # Each byte has a thread, and each guard a block of threads.
_ENTRY = struct.Struct("2Q")  # A guard's address and length.
_LEAST_BYTES = 4096
_POINTERS = ctypes.c_void_p, ctypes.c_void_p
PTX = f"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry scan(.param .u64 table, .param .u64 answers) {{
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
    ld.param.u64 %answer, [answers];
    mad.wide.u32 %answer, %guard, 1, %answer;
    mov.u32 %value, 1;
    st.u8 [%answer], %value;
    ret;
}}
"""


def table_of(guards: list[Span]) -> bytes:
    return b"".join([_ENTRY.pack(guard.ptr, guard.nbytes) for guard in guards])


class Scan:
    """Make this before the launch, and `finish` it afterwards. The device must be `working()`.

    Its pinned buffer has the table, and then a byte for each guard from each of the two looks.
    """

    def __init__(self, gpu: Gpu, stream: int, table: bytes) -> None:
        self._gpu, self._stream, self._count = gpu, stream, len(table) // _ENTRY.size
        contents = table + bytes(2 * self._count)
        size = max(_LEAST_BYTES, 1 << len(contents).bit_length())
        self._function, spare_by_size = _prepared(gpu)
        self._spare = spare_by_size[size]
        try:
            self._address = self._spare.pop()
        except IndexError:
            self._address = memory.allocate_pinned(size)
        ctypes.memmove(self._address, contents, len(contents))
        self._answers = self._address + len(table)
        self._queue(self._answers)

    def finish(self) -> tuple[bytes, bytes]:
        """Wait. For each guard, tell whether it had changed before the launch, and has now."""
        self._queue(self._answers + self._count)
        self._gpu.synchronize(self._stream)
        answers = ctypes.string_at(self._answers, 2 * self._count)
        self._spare.append(self._address)
        return answers[: self._count], answers[self._count :]

    def _queue(self, answers: int) -> None:
        if self._count:
            sizes, values = (self._count, 1, 1, _LONGEST_GUARD, 1, 1), (self._address, answers)
            arguments = self._stream, (values, _POINTERS), 0
            api.call("cuLaunchKernel", self._function, *sizes, 0, *arguments)


@functools.cache
def _prepared(gpu: Gpu) -> tuple[Any, defaultdict[int, list[int]]]:
    """The kernel, and the pinned buffers that no scan is using. A reset ends them all."""
    module = api.call("cuModuleLoadData", PTX.encode() + b"\0")
    return api.call("cuModuleGetFunction", module, b"scan"), defaultdict(list)
