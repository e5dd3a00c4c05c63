"""One pool on one device: its live blocks, its held ones, and the sources that they come from."""

from __future__ import annotations

import functools
import logging
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from bridges._base.guarded import Guarded
from bridges._base.interrupts import absorb
from bridges._base.leak import leak
from bridges._base.sizes import MIB
from bridges._base.weak import WeakSet
from bridges._cuda import api, graphs
from bridges._pool import crowding, log
from bridges._pool.block import Block, observers
from bridges._pool.callbacks import may_call_driver, note_driver_call
from bridges._pool.fences import KnownStream
from bridges._pool.held import Held
from bridges._pool.index import RegionIndex
from bridges._pool.source import ANYWHERE, CURRENT, Region, Source, Usage
from bridges._pool.streams import streams_of
from bridges._pool.supply import Supply
from bridges._pool.surplus import Surplus
from bridges._pool.turns import Turns
from bridges._pool.uses import begin_life, end_life, leave_home

_PAGE_BYTES = 2 * MIB  # The driver hands memory out in pages of this size.
_LONGEST_CHAIN = 10_000

# Those of every pool, installed or not, that may have memory to give back.
device_pools: WeakSet[DevicePool] = WeakSet()
# Those that have regions. Collecting one would hand its regions back to their sources too early.
pools_with_regions: set[DevicePool] = set()

# Compiled code reaches these without looking a name up.
_observers, _this_thread = observers, threading.get_ident
_log, _log_levels, _DEBUG = log.Log(), log.levels, logging.DEBUG


def _may_log() -> bool:
    return _log_levels.get(_DEBUG, True) and not log.logger.disabled


class DevicePool(Guarded):
    """Every public method takes the lock itself. No wait for a stream is made under the lock.

    `state` is the `PoolState` that this belongs to. It is kept alive for as long as any block is.
    That gives a new one its options through `settings.configure`.
    """

    def __init__(self, state: Any, device: int) -> None:
        Guarded.__init__(self)
        self.state = state
        self.device = device
        self.streams = streams_of[device]
        self.on_card: bool = state.kind.on_card
        self.card_bytes: int = self.streams.gpu.total_bytes
        self.is_open = True  # It is closed for good by a reset of the device.
        self.frozen = False  # CUDA is gone, so nothing more is given back.
        self.library_limit: int | None = None  # One that was set through a library's own call.
        self._is_exiting = sys.is_finalizing
        # The lock guards the rest. A pool's devices share one `allocations`, but no key in it.
        self.allocations: dict[int, Block] = state.allocations
        self.live_bytes = self.peak_bytes = self.blocks_made = 0
        self.index = RegionIndex()
        self.held = Held(self.streams, self.index, self._to_drop)
        self._due_for: str | None = None  # The library of a free that `catch_up` has yet to follow.
        self.turns = Turns(self.card_bytes)
        self._is_turn = False  # Whether the library would have waited in that free.
        self._has_much_owed = False
        self.kind = state.kind_for(device)  # That of the source from which new blocks come.
        with self.working():
            standby = functools.partial(state.home.open, device)
            self.supply = Supply(self.held, self.kind.open(device), standby)
        self.surplus = Surplus(self.held, self.supply)
        device_pools.add(self)

    @property
    def source(self) -> Source:
        """Where new blocks come from."""
        return self.supply.source

    @property
    def limit(self) -> int | None:
        return self.supply.limit

    def working(self) -> AbstractContextManager[None]:
        """The conditions under which a source may be called."""
        if not api.device_count:
            api.start()  # In a forked child, this raises the error that names the fork.
        note_driver_call()
        return self.streams.gpu.working()

    # Handing blocks out.

    def reuse(self, nbytes: int, most: int, library: str, home: KnownStream | None) -> Block | None:
        """A block in a ready region of up to `most` bytes, if there is one."""
        if self._lock.is_mine():
            return None
        block = None
        # This is `locked`, written out because it is the hot path.
        try:
            self._lock.acquire()
            region = self.held.pop(home, self.supply.rounded(nbytes), most)
            if region is not None:
                block = self.unlisted(Block.__new__(Block), 0, nbytes, library)
                self.fill(block, region, home)
                self._list(block)
            self._lock.release()
        except BaseException:
            self._abandon()
            raise
        finally:
            self._settle()
        if block is not None:
            self._announce(block)
        return block

    def take(self, nbytes: int, size: int, library: str, home: KnownStream | None) -> Block | None:
        """A block in a new region of `size` bytes, if the source has room for one."""
        block = self.unlisted(Block.__new__(Block), 0, nbytes, library)
        try:
            with self.working():
                self.locked(self._take, block, size, home)
                region = block._region
                if region is None:
                    return None
                if self.supply.budget is not None:
                    self.locked(self.supply.share_out)
                if not region.source.is_quiet:
                    self.supply.finish_taking(region, home)
        except BaseException:
            block._drop()
            raise
        self._announce(block)
        return block

    def has_room(self, nbytes: int) -> bool:
        """This takes that much from the source, and gives it straight back."""
        with self.working():
            return self.locked(self.supply.has_room, nbytes)

    def unlisted(self, block: Block, ptr: int, nbytes: int, library: str) -> Block:
        """Fill in `block`, without listing it and without any memory of ours."""
        block._pool = self
        block._region = None
        block._listed = False
        block._freed_by = block._serial = 0
        block._line = None
        block.ptr = ptr
        block.nbytes = nbytes
        block.library = library
        return block

    def fill(self, block: Block, region: Region, home: KnownStream | None) -> None:
        begin_life(region, self.streams, home)
        self.surplus.handed_out(region)
        region.nbytes = block.nbytes
        block.ptr = region.ptr
        block._region = region

    def blocks(self) -> list[Block]:
        return [block for block in list(self.allocations.values()) if block._pool is self]

    def is_unused(self) -> bool:
        return not (self.index.regions or self._queue)

    # Taking them back.

    def free(self, block: Block) -> None:
        """Every free comes through here, whether of pool, pinned or borrowed memory."""
        if self.frozen and self._is_exiting():
            return  # Python may already have cleared the globals that the rest would need.
        if self.streams.current or self.streams.captures.in_progress:
            block._freed_by = _this_thread()
        try:
            if (_observers or _may_log()) and block.ptr:
                for observer in (*_observers, _log):
                    observer.freed(block)
        except BaseException as error:
            self.submit(block)
            absorb(error)
        else:
            self.submit(block)
        if self._due_for is not None:
            self.catch_up()

    def catch_up(self) -> None:
        """Do the part of a free that calls the driver. This never raises or waits for the lock."""
        library = self._due_for
        if library is None or self.frozen or self._lock.is_mine() or not may_call_driver():
            return
        try:
            is_turn, has_much_owed = self._is_turn, self._has_much_owed
            self._is_turn, self._has_much_owed, self._due_for = False, False, None
            poll = functools.partial(self.held.poll, self.streams.current_in(_this_thread()))
            self._submit_work(poll)
            if crowding.wait_as_numba_would(self.held, is_turn):
                self._submit_work(poll)
            if self.supply.budget is not None:
                self._submit_work(self.supply.share_out)
            if has_much_owed or self.supply.others():
                is_turn = is_turn or library == "rmm"  # RMM alone waits in every free.
                with self.working():
                    if has_much_owed and self.surplus.is_too_much(is_turn):
                        self._submit_work(self.surplus.give_back)
                    elif self.surplus.is_any_stranded(library, is_turn):
                        self._submit_work(self.surplus.give_back_stranded)
        except BaseException as error:
            absorb(error)

    def look_at_surplus(self) -> None:
        """The source could not give back for a while, and now it can."""
        self._due_for, self._has_much_owed = "numba", True
        self.catch_up()

    def _submit_work(self, work: Callable[[], None]) -> None:
        self.submit(functools.partial(self._do_if_allowed, work))

    def call_held(self, work: Any, *args: Any) -> None:
        """Call a method of `held` that asks the driver, unless this thread is changing it now."""
        if not (self.frozen or self._lock.is_mine()):
            with self.working():
                self.locked(work, *args)
            self.locked(self._after_changes)

    def drain(self, wait: bool = True) -> bool:
        """Give back all that has passed its fences, and with `wait` all that no graph keeps.

        Returns whether any of it was borrowed.
        """
        held = self.held
        at_first = held.loans_ended
        # Dropping a borrowed array can in its turn free a block of ours, or another such array.
        for _ in range(_LONGEST_CHAIN):
            before = held.loans_ended
            if self.index.regions or self._queue:
                self.call_held(self._give_all)
                if wait and not (self.frozen or self._lock.is_mine()):
                    self._wait_and_give_all()
            if held.loans_ended == before:
                break
        return held.loans_ended != at_first

    def _wait_and_give_all(self) -> None:
        lives = [graph.life for graph in self.locked(self.held.graphs) if graph.has_ended]
        if lives or self.held.count() > self.held.kept.count:
            self.streams.waits.for_all()
            graphs.let_end(lives)
            self.call_held(self._give_all)

    def trim(self, keep: int = 0) -> int | None:
        """Give the card all that is held or idle but `keep` bytes. Returns what it got."""
        before = self.usage().total_bytes()
        self.drain()
        if not keep or self.usage().idle_bytes() > keep:
            self.trim_sources()
            # Most sources can only give back whole slabs, so what is to be kept is taken again.
            missing = (keep - self.usage().idle_bytes()) // _PAGE_BYTES * _PAGE_BYTES
            if missing > 0 and self.source.caches:
                self.has_room(missing)
        self.surplus.begin_again()
        after = self.usage().total_bytes()
        return None if before is None or after is None else max(0, before - after)

    def usage(self) -> Usage:
        with self.working():
            return self.supply.usage()

    def announce(self) -> None:
        for listener in tuple(self.state.listeners) if self.is_open else ():
            with self.working():
                listener(self)

    def trim_sources(self) -> None:
        with self.working():
            self.locked(self.supply.trim)
        self.announce()  # A source may have replaced what a library reaches natively.

    # When the pool or CUDA goes away.

    def rest(self) -> None:
        """The pool is no longer installed. If nothing is left in it, it need not be visited."""
        self.trim()
        if self.is_unused():
            device_pools.discard(self)

    def close(self) -> None:
        """The device is about to be reset. Blocks that outlive that are given back as they die."""
        self.is_open = False
        device_pools.discard(self)
        # A wrapper that has been taken off is known only to the regions that it supplied.
        sources = [*self.supply.sources(), self.supply.wrapper]
        sources += [region.source for region in list(self.index.regions.values())]
        with self.working():
            for source in filter(None, dict.fromkeys(sources)):
                source.close()
        self.locked(self._write_off)

    def freeze(self) -> None:
        """Stop for good, at exit or in a forked child. No region is handed out or given back."""
        leak(self)
        self.frozen = True
        self.renew_lock()
        self.held.forget_all()

    # The rest runs under the lock.

    def _take(self, block: Block, size: int, home: KnownStream | None) -> None:
        wrapper = self.supply.wrapper
        try:
            region = self.supply.take(size, home) if wrapper is None else wrapper.take(size, False)
            self.fill(block, region, home)
        except MemoryError:
            return
        self.submit((block,))  # By the queue, since this may be a finalizer inside another change.

    def _list(self, block: Block) -> None:
        self.allocations[block.ptr] = block
        block._listed = True
        self.blocks_made += 1
        self.live_bytes += block.nbytes
        if self.live_bytes > self.peak_bytes:
            self.peak_bytes = self.live_bytes

    def _announce(self, block: Block) -> None:
        if not (_observers or _may_log()):
            return
        try:
            for observer in (*_observers, _log):
                observer.taken(block)
        except BaseException:
            block._drop()
            raise

    def _apply(self, change: Any) -> None:
        """A change is a block that was freed, a tuple of one block that is new, or a function."""
        if type(change) is Block:
            self._hold(change)
        elif type(change) is tuple:
            block = change[0]
            self._add_region(block._region)
            self._list(block)
        else:
            change()

    def _hold(self, block: Block) -> None:
        region = block._region
        if region is None:  # Two threads freed it at once.
            return
        block._region = None
        if block._listed:
            del self.allocations[block.ptr]
            self.live_bytes -= block.nbytes
        elif block.ptr:  # An interrupt kept it from being listed, and a repair has dealt with it.
            return
        elif region.source.lost:  # Dropping this borrowed buffer would free a stale address.
            leak(region)
            return
        else:  # It is borrowed.
            self._add_region(region)
        if self.frozen:
            return
        if not self.is_open:  # It has outlived a reset, so its streams are new ones.
            self.streams = self.held.streams = streams_of[self.device]
            region.home, region.reach = None, ANYWHERE
        end_life(region, self.streams, block, self.held.is_safe)
        # What goes back to an earlier source is of no use there, so the card may be due to get it.
        is_of_earlier_source = region.source is not self.supply.source and (
            not region.source.reusable or region.size >= self.held.batch_bytes
        )
        if region.size >= self.held.limit and block.library == "rmm" and self.held.is_safe:
            if region.home is not self.streams.legacy:
                leave_home(region)  # RMM's own free would wait, and so let others have the memory.
        is_counted, is_deferred = region.reach != CURRENT, bool(self.streams.captures.pauses)
        is_turn = is_counted and self.turns.is_turn(block.nbytes, is_deferred)
        has_much_owed = self.on_card and self.surplus.freed(region, block.library)
        # CuPy's own pool would keep a large region too, where RMM would give it to the card.
        has_no_limit = self.supply.limit is None and self.supply.budget is None
        if self.held.add(region, has_no_limit and block.library == "cupy") or is_of_earlier_source:
            self._due_for = block.library
        if self.supply.budget is not None and not region.source.caches:
            self._due_for = block.library  # The others' share has grown.
        if has_much_owed:
            self._due_for, self._has_much_owed = block.library, True
        if is_turn and (has_much_owed or self.held.is_worth_a_wait()):
            self._due_for, self._is_turn = block.library, True

    def _add_region(self, region: Region) -> None:
        pools_with_regions.add(self)
        self.index.add(region)

    def _after_changes(self) -> None:
        if not self.index.regions:
            pools_with_regions.discard(self)

    def _do_if_allowed(self, work: Callable[[], None]) -> None:
        """The lock's holder does this, and may be another thread than the one that asked."""
        if may_call_driver():
            with self.working():
                work()

    def _give_all(self) -> None:
        self.held.poll_graphs(sys.maxsize)
        self.held.poll(None)
        self.held.give_ready(True)

    def _write_off(self) -> None:
        """Forget what is held, and what lost sources supplied."""
        gone = self.held.regions()
        self.held.forget_all()
        self.held.configure(0, self.held.is_safe, True)
        for block in self.blocks():
            region = block._region
            if region is not None and region.source.lost:
                gone.append(region)
                block._region = None  # The repair below takes it off the list.
        leak(gone)
        for region in gone:
            self.index.remove(region)
        self._repair()
        self._after_changes()

    def _repair(self) -> None:
        self.live_bytes = 0
        for block in self.blocks():
            block._listed = True
            if block._region is None:
                del self.allocations[block.ptr]
            else:
                self.live_bytes += block.nbytes
        self.index.recount()
        self.held.recount()
        # A region may have been on its way from one list to the next.
        in_a_list = {*self.held.regions(), *[block._region for block in self.blocks()]}
        for region in list(self.index.regions.values()):
            if region not in in_a_list:
                self.held.hold_for_all(region)
