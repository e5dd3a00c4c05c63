"""Noting which streams touch a live block, and working out what it must wait for when it is freed.

This is what PyTorch's `record_stream` does, but nobody has to call it.
"""

from __future__ import annotations

import threading

from bridges._pool.block import Block
from bridges._pool.captures import Keeper
from bridges._pool.fences import Fence, KnownStream
from bridges._pool.source import ANYWHERE, CURRENT, FLAG_BYTES, SEEN, Region
from bridges._pool.streams import Streams

_NUMBAS = frozenset(["numba", "numba-cuda-mlir"])
_MANY = 16  # A block with more streams or graphs than this forgets those that are done with it.
_this_thread = threading.get_ident


def before_use(blocks: list[Block], streams: Streams, stream: KnownStream) -> None:
    """Work on these blocks is about to be queued on `stream`. It must follow their last owners."""
    for block in blocks:
        region = block._region
        if region is not None and region.last_owner is not None:
            if stream is not region.home:
                _follow_last_owner(region, region.last_owner, streams, stream)
            elif stream is not streams.legacy or region.nbytes <= FLAG_BYTES:
                fix_last_owner(block)


def fix_last_owner(block: Block | None) -> None:
    """Record that fence now, so that it does not follow work which is queued later.

    Such work may be waiting for the very kernel that will be made to wait for the fence.
    """
    if block is not None and block._region is not None and block._region.last_owner is not None:
        block._region.last_owner.record()


def _follow_last_owner(region: Region, fence: Fence, streams: Streams, stream: KnownStream) -> None:
    with streams.gpu.working():
        if fence.has_passed():
            region.last_owner = None
        else:
            fence.hold_back(stream.handle)


def after_use(blocks: list[Block], streams: Streams, stream: KnownStream) -> Fence | None:
    """Work on these blocks has just been queued on `stream`, or with no fence captured there."""
    if stream.capture is not None:
        _use_in_graph(blocks, stream, stream.capture)
        return None
    fence = streams.fence_after_use(stream)
    for block in blocks:
        region = block._region
        if region is None or region.latest_use is fence:
            continue
        if stream is not streams.legacy or region.home is not stream:
            region.latest_use = fence
            if region.home is not None:
                fence.record()  # Its home may have to wait for this, and must not for later work.
            if region.uses is None:
                region.uses = {stream: fence}
            else:
                region.uses[stream] = fence
                if len(region.uses) > _MANY:
                    _forget_passed_uses(region.uses, streams)
    return fence


def _forget_passed_uses(uses: dict[KnownStream, Fence], streams: Streams) -> None:
    """An array may live long, and meet a new stream with every request that a server gets."""
    with streams.gpu.working():
        for stream, fence in list(uses.items())[:2]:
            if fence.has_passed() and uses.get(stream) is fence:
                del uses[stream]
            elif (latest := uses.pop(stream, None)) is not None:
                uses.setdefault(stream, latest)  # It goes last, so that the others get a turn.


def _use_in_graph(blocks: list[Block], stream: KnownStream, graph: Keeper) -> None:
    for block in blocks:
        region = block._region
        if region is not None:
            keepers = region.keepers or []
            if not keepers or keepers[-1] is not graph:
                if len(keepers) > _MANY:
                    region.keepers = [keeper for keeper in keepers if not keeper.is_over()]
                _keep(region, [graph])
            home = region.home
            if home is not None and home.capture is not None and home is not stream:
                region.home = None  # The capture has forked, so no one stream orders its uses.


def expose(block: Block, reach: int) -> None:
    """The block's address is going where we cannot follow it."""
    region = block._region
    if region is not None and region.reach < reach:
        region.reach = reach


def note_address_read(block: Block) -> None:
    """Someone has read the address of a Numba array that lies in `block`."""
    region = block._region
    if region is not None and region.reach == SEEN and region.caller != _this_thread():
        # Numba alone covers every stream for its own arrays, and none for its views of others.
        region.reach = ANYWHERE if region.ptr else CURRENT


def mark_in_call(blocks: list[Block], is_in_call: bool) -> None:
    """In a launch or a copy that we see, Numba's own reads of an address do not count."""
    thread = _this_thread() if is_in_call else 0
    for block in blocks:
        if block._region is not None:
            block._region.caller = thread


def move_home(block: Block, streams: Streams, stream: KnownStream) -> None:
    """The block is about to be freed in the order of `stream`, as RMM and cuda.core do it."""
    region = block._region
    if region is None or region.home is None:
        return
    if stream.capture is not None:
        _use_in_graph([block], stream, stream.capture)
        return
    if stream is not streams.legacy:
        streams.fence_after_use(stream)
    was_on_legacy, region.home = region.home is streams.legacy, stream
    if was_on_legacy and stream is not streams.legacy:
        after_use([block], streams, streams.legacy)  # Its uses there were not noted.


def begin_life(region: Region, streams: Streams, home: KnownStream | None) -> None:
    region.home = home
    region.born = streams.clock
    region.reach = SEEN if home is None else CURRENT
    region.keepers = None
    if streams.captures.in_progress:
        _keep(region, streams.captures.of_thread(_this_thread()))
    if home is not None and home.capture is not None:
        _keep(region, [home.capture])


def end_life(region: Region, streams: Streams, block: Block, is_safe: bool) -> None:
    """Set what the region must wait for. This makes no call to the driver."""
    has_seen_changes = region.born != streams.clock
    if has_seen_changes or streams.captures.in_progress or streams.captures.pauses:
        _add_keepers(region, streams, block)
    home, uses = region.home, region.uses
    region.uses = region.latest_use = region.fences = region.guesses = None
    if home is not None and home.capture is not None:
        # As in CuPy's own pool, a captured loop does not need new memory for every pass.
        forks = list(home.capture.streams.values()) if has_seen_changes else []
        has_switched = any([stream.switched_at > region.born for stream in forks])
        is_plain = not (has_switched or uses or home.capture.has_ended)
        if is_plain and region.reach == CURRENT and len(region.keepers or ()) == 1:
            return
        region.home = home = None
    if home is None:
        region.last_owner = None
    elif home is streams.legacy or home.owner is not None or block.library == "cupy":
        region.last_owner = home.next_fence()
    else:
        region.last_owner = home.last  # `move_home` has just recorded that.
    if not is_safe:
        streams.has_unsafe_frees = True
        return
    if uses is not None:
        if home is not None:
            uses.pop(home, None)
        region.fences = list(uses.values())
    if region.reach == ANYWHERE:
        region.fences = [*(region.fences or ()), streams.every.next_fence()]
    elif region.reach == CURRENT:
        is_alone = home is streams.legacy and not (has_seen_changes or streams.current)
        if not is_alone or region.source.host_visible:
            _add_guesses(region, streams, streams.current_in(block._freed_by))


def leave_home(region: Region) -> None:
    """Have a freed region wait for its home stream too, as one of Numba's would."""
    if region.last_owner is not None:
        region.fences = [*(region.fences or ()), region.last_owner]
    region.home = region.last_owner = None
    if region.reach == CURRENT:
        region.reach = SEEN


def _add_keepers(region: Region, streams: Streams, block: Block) -> None:
    captures = streams.captures
    _keep(region, captures.of_thread(block._freed_by))
    if region.reach != SEEN:
        _keep(region, captures.ours_since(region.born))
    if block.library in _NUMBAS:
        _keep(region, captures.pauses)


def _keep(region: Region, keepers: list[Keeper]) -> None:
    if keepers:
        region.keepers = list(dict.fromkeys([*(region.keepers or ()), *keepers]))


def _add_guesses(region: Region, streams: Streams, frees_on: KnownStream) -> None:
    """Guess that each stream which was current in CuPy during the block's life has used it."""
    guesses, legacy = [], streams.legacy
    region.is_handed_over = False
    for stream in (legacy, *streams.active()):
        has_switched = stream.switched_at > region.born
        is_current = streams.is_legacy_current() if stream is legacy else bool(stream.threads)
        if stream is not region.home and (is_current or has_switched):
            is_likely = has_switched or stream is frees_on
            if not is_likely and region.home is not None and stream in streams.overdue:
                continue  # This guess too would be given up long before that stream got to it.
            fence = stream.next_fence() if is_current or stream is legacy else stream.last
            if fence is not None and not fence.is_known_to_have_passed():
                guesses.append(fence)
                region.is_handed_over = region.is_handed_over or is_likely
    if region.source.host_visible and region.last_owner is not None:
        guesses.append(region.last_owner)  # The next owner may write from the host at once.
    if region.home is None and region.ptr:  # With no home to fall back on, it has to wait.
        region.fences = guesses + (region.fences or [])
    else:
        region.guesses = guesses
