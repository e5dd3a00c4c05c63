"""What clients call. A request goes to the engine, then to the source, and then to recovery."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from bridges._cuda import api, captures
from bridges._cuda.streams import Stream, as_stream
from bridges._engine.blocks import Block
from bridges._policy import recovery
from bridges._policy.device_pool import DevicePool, device_pools
from bridges._policy.growth import Growth
from bridges._policy.refusal import error_for
from bridges._sizes import whole

_timeline = captures.timeline
_LARGEST = 1 << 60  # No source has this much, and sums of such sizes still fit in 64 bits.


class Allocator:
    """Allocates from `pool`.

    Between a source's answer and the caller, a block passes only through compiled code. No signal
    handler can run there, so Ctrl-C cannot make us lose it.
    """

    def __init__(self, pool: DevicePool) -> None:
        self.pool = pool
        self.engine = pool.engine
        self._growth = Growth(pool)

    def take(self, nbytes: int, library: str, stream: Any = None) -> Block:
        """`stream` is any library's, and matters only in a capture or with `stream_safe=False`."""
        if type(nbytes) is not int or not 0 < nbytes <= _LARGEST:
            nbytes = whole(nbytes, "the size")
            if not nbytes:
                return self.engine.unlisted(Block.__new__(Block), 0, 0, library)
            if nbytes > _LARGEST:
                raise error_for(self.pool, nbytes, library, hopeless=True)
        if _timeline.period.captures:
            return self._take_in_capture(nbytes, library, stream)
        block = self.engine.reuse(nbytes, library)
        if block is None:
            block = self._take_new(nbytes, library, stream)
        return block

    def make_room(self, nbytes: int, library: str) -> None:
        """For a library that calls the source natively: raise unless it now has room."""
        self._keep_trying(nbytes, library, self.engine.try_out, (self.pool.supply.take, nbytes))

    def _take_in_capture(self, nbytes: int, library: str, stream: Any) -> Block:
        ours = captures.ours_here()
        if ours is not None and ours.allocate is not None and self.pool.on_card:
            block: Block | None = ours.allocate(nbytes, library)
            assert block is not None
            return block
        theirs = captures.theirs_on(_stream_of(library, stream))
        block = None
        if theirs is not None and theirs.taken and theirs.order.is_one_line():
            block = self.engine.reclaim(nbytes, library, theirs.taken)
        if block is None:
            block = self.engine.reuse(nbytes, library)
        if block is None:
            block = self._take_new(nbytes, library, stream)
        if theirs is not None:
            theirs.taken.add(block._region)
        return block

    def _take_new(self, nbytes: int, library: str, stream: Any) -> Block:
        if not api.device_count:
            api.start()  # In a forked child, this raises the error that names the fork.
        engine, supply = self.engine, self.pool.supply
        if engine.is_unused():
            device_pools.add(self.pool)
        engine.make_room(nbytes, supply.source)
        block = engine.reuse(nbytes, library)
        if block is not None:
            return block
        source = supply.source
        is_large = max(nbytes, source.new_slab_bytes) >= source.terms.large_bytes
        if is_large or (source.caches and engine.is_unused()):
            self._growth.make_way(nbytes)
        on = None if engine.held.safe else _stream_of(library, stream)
        if supply.limit is None and self._sizes_are_creeping_up(nbytes):
            try:
                return engine.take(supply.take, nbytes, engine.largest_for(nbytes), library, on)
            except MemoryError:
                pass
        arguments = supply.take, nbytes, nbytes, library, on
        taken: Block = self._keep_trying(nbytes, library, engine.take, arguments)
        return taken

    def _sizes_are_creeping_up(self, nbytes: int) -> bool:
        """Whether a ready region was only just too small. The next one then gets some room."""
        if nbytes >= self.engine.held.batch_bytes >> 3:
            return False
        return self.engine.has_ready(nbytes - (nbytes >> 4), nbytes)

    def _keep_trying(
        self, nbytes: int, library: str, attempt: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Any:
        if not recovery.could_fit(self.pool, nbytes):
            raise error_for(self.pool, nbytes, library, hopeless=True)
        remedies = None
        while True:
            try:
                return attempt(*arguments)
            except MemoryError:
                pass
            remedies = remedies or recovery.remedies(self.pool, nbytes, library)
            next(remedies)


def _stream_of(library: str, stream: Any) -> Stream:
    return captures.current_stream(library) if stream is None else as_stream(stream)


class Allocators:
    """A pool's allocator for each device. A device is opened at its first use, and no sooner."""

    def __init__(self, open_device: Callable[[int], Allocator]) -> None:
        self.by_device: dict[int, Allocator] = {}
        self._open_device = open_device
        self._only: Allocator | None = None  # With one GPU, the driver need not be asked which.

    def on(self, device: int) -> Allocator:
        allocator = self.by_device.get(device)
        return self._open_device(device) if allocator is None else allocator

    def here(self) -> Allocator:
        """That of the calling thread's device."""
        if self._only is not None:
            return self._only
        allocator = self.on(api.current_device())
        if api.device_count == 1:
            self._only = allocator
        return allocator

    def forget(self, device: int) -> None:
        self.by_device.pop(device, None)
        self._only = None
