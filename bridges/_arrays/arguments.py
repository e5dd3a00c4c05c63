"""Finding the memory that a launch or a copy of Numba's uses, and noting its stream there.

Numba keeps no argument alive. A block of ours is held until that stream has passed, PyTorch is told
of its tensors, and any other memory is borrowed.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from bridges._arrays import foreign, layout, owners, tensors
from bridges._arrays.numbas import NumbaPackage
from bridges._arrays.pointers import Pointer, block_of
from bridges._cuda.streams import meaning_of_zero
from bridges._pool import bounds
from bridges._pool.block import Block
from bridges._pool.fences import KnownStream
from bridges._pool.streams import Streams, streams_of
from bridges._pool.uses import after_use, before_use

_ON_THE_HOST = (int, float, complex, np.generic, np.ndarray)
_streams_of = streams_of  # Compiled code reaches this without looking a name up.


class Work:
    """One launch or copy. Whoever makes it sorts its arguments into the first three lists."""

    def __init__(self, device: int) -> None:
        self.start(device)

    def start(self, device: int) -> None:
        """A launch calls this on a bare object, which is quicker than a call of the class."""
        self.device = device
        self.blocks: list[Block] = []
        self.tensors: list[Any] = []
        self.others: list[Any] = []
        # `Arguments.before` sets the rest.
        self.streams: Streams | None = None
        self.stream: KnownStream | None = None
        self.loans: list[object] | None = None
        self.follower: tensors.Follower | None = None


class Arguments:
    def __init__(self, numba: NumbaPackage) -> None:
        self.is_safe = True  # This follows `stream_safe`.
        self._zero = meaning_of_zero()
        self._hint_class = numba.module("args").ArgHint
        self._pointer_classes = numba.driver.MemoryPointer, numba.driver.OwnedPointer
        self._built_in_class = numba.driver.AutoFreePointer

    def each(self, arguments: Any) -> list[Any]:
        """Those that may be on the GPU, with tuples and hints such as `cuda.In` opened."""
        found = []
        for argument in arguments:
            if isinstance(argument, (tuple, list)):
                found += self.each(argument)
            elif isinstance(argument, self._hint_class):
                found += self.each([argument.value])
            elif not isinstance(argument, _ON_THE_HOST):
                found.append(argument)
        return found

    def before(self, work: Work, handle: int) -> None:
        """The work is about to be queued on the stream that Numba knows by `handle`."""
        if not self.is_safe:
            return
        streams = work.streams = _streams_of[work.device]
        stream = work.stream = streams.find(handle or self._zero)
        for argument in work.others:
            self._add(work, argument)
        if work.tensors:
            for tensor in tensors.loaded().record(work.tensors, work, stream):
                self._add_array(work, tensor, False)
        before_use(work.blocks, streams, stream)

    def after(self, work: Work) -> None:
        """The work has been queued, or the try has failed."""
        streams, stream = work.streams, work.stream
        if streams is None or stream is None or not (work.blocks or work.follower):
            return
        fence = after_use(work.blocks, streams, stream)
        if fence is not None and work.loans:
            fence.record()  # Memory that is not ours must not wait for later work.
        if fence is not None and work.follower is not None:
            work.follower.follow(fence)

    def _add(self, work: Work, argument: Any) -> None:
        if getattr(type(argument), "__cuda_ndarray__", False):
            self._add_pointer(work, argument.gpu_data)
        elif isinstance(argument, self._pointer_classes):
            self._add_pointer(work, argument)
        elif tensors.is_tensor(argument):
            work.tensors.append(argument)
        elif tensors.is_pinned(argument):
            self._add_range(work, argument, argument.data_ptr(), argument.element_size(), False)
        elif _is_readable(argument):
            self._add_array(work, argument, True)

    def _add_array(self, work: Work, array: Any, may_record: bool) -> None:
        try:
            it = foreign.describe(array, None)
            span = layout.cached(it.shape, it.dtype, it.strides)
        except Exception:  # Numba will raise its own error, unless an extension can pass it.
            return
        self._add_range(work, array, it.ptr + span.start, span.nbytes, may_record)

    def _add_pointer(self, work: Work, pointer: Any) -> None:
        """The memory of a Numba array may be a view of any other library's."""
        if not isinstance(pointer, Pointer):
            # Numba's built-in manager needs no help, since its frees wait for the device.
            if pointer is not None and not isinstance(pointer.owner, self._built_in_class):
                self._add_range(work, pointer, pointer.device_pointer_value, pointer.size, True)
        elif pointer.within is not None:
            work.blocks.append(pointer.within)
        elif isinstance(pointer.keeps, self._pointer_classes):
            self._add_pointer(work, pointer.keeps)
        elif tensors.is_tensor(pointer.keeps):
            work.tensors.append(pointer.keeps)
        elif (block := bounds.block_around(pointer.ptr)) is not None:
            work.blocks.append(block)
        elif isinstance(given := pointer.keeps, owners.GivenOwner) and given.owner is not None:
            self._add_range(work, given.owner, given.start, given.end - given.start, True)

    def _add_range(self, work: Work, array: Any, start: Any, nbytes: int, may_record: bool) -> None:
        if not (start and nbytes):
            return
        root = owners.root_of(array, start, nbytes)
        if may_record and tensors.is_tensor(root):
            work.tensors.append(root)
            return
        is_capturing = work.stream is not None and work.stream.capture is not None
        keeper = owners.keep_root(root, start, nbytes, None, is_capturing)
        work.loans = [*(work.loans or ()), keeper]
        if (block := block_of(keeper)) is not None:
            work.blocks.append(block)


def _is_readable(argument: Any) -> bool:
    try:
        return foreign.is_on_gpu(argument)
    except Exception:  # Numba will raise its own error, unless an extension can pass it.
        return False
