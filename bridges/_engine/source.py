"""A source is where one device's memory comes from, and a region is a piece taken from it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from bridges._cuda.captures import Period, timeline
from bridges._cuda.streams import Stream


class Usage(NamedTuple):
    """What a source says of itself, in bytes. A figure that it cannot know is None."""

    reserved: int | None = None
    used: int | None = None  # By us, held blocks included, and by libraries that call it natively.
    most_used: int | None = None
    limit: int | None = None  # One that the source enforces itself.
    also_idle: int = 0  # What another library has left idle in it, and `reserved` does not count.
    activity: object = None  # This changes whenever a library allocates from it natively.

    def total_bytes(self) -> int | None:
        return None if self.reserved is None else self.reserved + self.also_idle

    def idle_bytes(self) -> int:
        if self.reserved is None or self.used is None:
            return 0
        return max(0, self.reserved - self.used) + self.also_idle


class Terms(NamedTuple):
    """What the pool asks of a source."""

    limit: int | None = None
    stream_safe: bool = True
    hold_limit: int = 0  # A larger region is given back as soon as it is freed.
    large_bytes: int = 1 << 62  # From this size on, a request or a slab matters to the whole card.
    is_resting: bool = False  # The pool has been uninstalled, so any setting is to be put back.
    is_standby: bool = False  # It serves only while another source is unavailable.


class Unavailable(Exception):
    """A source cannot be used just now, for a reason other than being full."""


class Source:
    """A subclass overrides `take`, and the other methods as it can.

    Each method is called in any thread, with the device's context current. `granularity` is what
    the source rounds each request up to. A source that `caches` keeps what it is given back, and
    may join it to its neighbours or hand it out again in the order of a stream.
    """

    def __init__(self, device: int, name: str, granularity: int = 1, caches: bool = True) -> None:
        self.device = device
        self.name = name
        self.granularity = granularity
        self.caches = caches
        # The pool keeps the rest, under the engine's lock.
        self.terms = Terms()
        self.after_give: Callable[[Source], None] | None = None
        self.new_slab_bytes = 0  # A source that cuts slabs adds the size of each new one.
        self.taken_bytes = 0  # The size of the regions that we have, live or held.
        self.located = False  # Whether `host_visible` has been found out yet.
        self.host_visible = False  # A barrier orders only the GPU, so such memory needs its fence.
        self.reusable = True  # Whether a freed region may serve again without coming back here.
        self.lost = False  # A reset of the device has destroyed its memory.

    def take(self, nbytes: int, stream: Stream) -> Region:
        """Return a region that is ready in `stream`'s order. Raise MemoryError if there is none."""
        raise NotImplementedError

    def before_give(self, region: Region) -> None:
        """Queue any work that must come before `give`. This may be called again after an error."""

    def give(self, region: Region) -> None:
        """Take a region back, in one step. Its handle is then dropped, which is often enough."""

    def trim(self) -> None:
        """Give idle memory back to the card."""

    def usage(self) -> Usage:
        return Usage(self.taken_bytes, self.taken_bytes)

    def store(self) -> object:
        """A key that is the same for all who draw on the memory that this draws on."""
        return self

    def restart_peak(self) -> None:
        """Bring the `most_used` of `usage` down to what is used now."""

    def has_room(self, nbytes: int, idle_bytes: int) -> bool:
        """Whether what is idle can serve a request. If not, it is trimmed before the request."""
        return nbytes < self.terms.large_bytes or idle_bytes >= nbytes

    def why_unavailable(self) -> str:
        """If `take` would raise Unavailable whatever the size, the reason."""
        return ""

    def follow(self, terms: Terms) -> Source:
        """Take on new terms. Returns the source to use from now on: this one, or a successor."""
        self.terms = terms
        return self

    def close(self) -> None:
        """The device is about to be reset."""
        self.lost = True


class Region:
    """Memory that we have taken from `source`. It serves one block after another.

    `handle` is whatever the source wants kept with it. A region that is `apart` was not cut from a
    slab that larger requests could use, so holding it is in nobody's way.
    """

    __slots__ = (
        "apart",
        "born",
        "died",
        "handle",
        "key",
        "nbytes",
        "ptr",
        "ready_since",
        "size",
        "source",
    )

    def __init__(
        self, source: Source, ptr: int, nbytes: int, handle: Any = None, apart: bool = False
    ) -> None:
        self.source = source
        self.ptr = ptr
        self.size = nbytes + -nbytes % source.granularity
        self.handle = handle
        self.apart = apart
        # The engine keeps the rest, under its lock.
        self.key: int | None = None  # Its place in the engine's index, once it has one.
        self.nbytes = nbytes  # The size of its latest block.
        self.ready_since = 0  # A number that is higher for those that became ready later.
        self.born: Period = timeline.period  # When that block was allocated.
        self.died: Period = timeline.period  # When that block was freed.
