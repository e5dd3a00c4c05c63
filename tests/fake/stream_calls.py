"""The fake driver's streams and events. What they refuse was checked against an H200."""

import _thread
import ctypes
import itertools
import os
import threading
from dataclasses import dataclass, field

from tests.fake.hardware import (
    CAPTURE_IMPLICIT,
    CAPTURE_ISOLATION,
    CAPTURE_UNSUPPORTED,
    CAPTURED_EVENT,
    INVALID_HANDLE,
    INVALID_VALUE,
    NOT_READY,
    Refusal,
    Work,
)

LEGACY, PER_THREAD = 1, 2
_ids = itertools.count(1)


@dataclass(eq=False)
class Stream:
    device: int
    is_blocking: bool
    id: int = field(default_factory=lambda: next(_ids))
    behind: set = field(default_factory=set)  # The work that its next work follows.


class StreamCalls:
    # What tests call.

    def new_stream(self, non_blocking=False):
        """As in the real driver, the handle of a destroyed stream is used again at once."""
        handle = self._spare_handles.pop() if self._spare_handles else next(self._handles)
        self._streams[handle] = stream = Stream(self.device(), not non_blocking)
        if stream.is_blocking:
            self._blocking.append(stream)
        return handle

    def run(self, ptr, nbytes, stream=0, **options):
        """Queue a kernel that touches this memory until `finish`, or capture one."""
        if int(stream) in self.captures:
            return self.capture_node(int(stream))
        with self.lock:
            self._use(stream)
            work = Work(self._stream(stream).device, ptr, nbytes, self.on_stream(stream), **options)
            self.wait_for(stream, {work})
            self.work = [*(w for w in self.work if not w.done), work]
        return work

    def launch(self, stream):
        """A launch through cuda-bindings, which can be told to read 0 as the per-thread stream."""
        is_per_thread = os.environ.get("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM") == "1"
        self.run(0, 0, int(stream) or PER_THREAD * is_per_thread)

    def finish(self, works=None):
        """Finish these, by default all, and whatever they were queued behind."""
        works = set(self.work if works is None else works)
        wanted = works.union(*(work.after for work in works))
        for work in [work for work in self.work if work in wanted and not work.done]:
            work.done, work.after = True, set()
            if work.callback:
                self._call_back(work.callback)

    def races(self, ptr, nbytes, stream=None):
        """The work that could still touch this memory under a new user on `stream`, or on any."""
        ordered = set() if stream is None else self.on_stream(stream)
        pending = (work for work in self.work if not work.done and work not in ordered)
        return [
            work for work in pending if work.ptr < ptr + nbytes and ptr < work.ptr + work.nbytes
        ]

    def on_stream(self, stream):
        """The unfinished work that new work on `stream` would wait for."""
        stream = self._stream(stream)
        legacy, behind = self._legacy[stream.device], stream.behind
        if stream is legacy:
            behind = behind.union(*(s.behind for s in self._blocking if s.device == stream.device))
        elif stream.is_blocking:
            behind = behind | legacy.behind
        return {work for work in behind if not work.done}

    def wait_for(self, stream, works):
        self._stream(stream).behind = self.on_stream(stream) | works

    def link(self, first, then):
        """What a library does to order one stream behind another."""
        if (int(first) or LEGACY) != (int(then) or LEGACY):
            self._events[event := next(self._handles)] = self.device(), set()
            self.cuEventRecord(event, first)
            self.cuStreamWaitEvent(then, event, 0)

    # The driver's functions.

    def cuStreamCreate(self, flags):
        self._current()
        return self.cu.CUstream(self.new_stream(flags))

    def cuStreamDestroy(self, stream):
        if self._streams.pop(int(stream), None):
            self._spare_handles.append(int(stream))
        self._blocking = [s for s in self._blocking if self._is_alive(s) or self._is_busy(s)]

    def cuStreamGetFlags(self, stream):
        self._refuse_if_capturing(stream)
        return int(not self._stream(stream).is_blocking)

    def cuStreamGetId(self, stream):
        self._refuse_if_capturing(stream)
        return self._stream(stream).id

    def cuStreamGetCtx(self, stream):
        return self.cu.CUcontext(self._stream(stream).device + 1)

    def cuStreamQuery(self, stream):
        if self._asked(stream):
            raise Refusal(NOT_READY)

    def cuStreamSynchronize(self, stream):
        self._wait_on_host(self._asked(stream))

    def cuStreamWaitEvent(self, stream, event, flags):
        works = self._event(event, any_device=True)
        self._use(stream)
        if self._captured_events.get(event):
            if int(stream) <= LEGACY:
                self._break([self._captured_events[event][0]], CAPTURE_IMPLICIT)
            self.join_capture(int(stream), event)
        elif int(stream) in self.captures:
            self._break([self.captures[int(stream)]], CAPTURE_ISOLATION)
        else:
            self.wait_for(stream, works)

    def cuModuleLoadData(self, ptx):
        return ptx

    def cuModuleGetFunction(self, module, name):
        return name.decode()

    def cuKernelGetFunction(self, kernel):
        return kernel + 8

    def cuLaunchKernel(self, function, *arguments):
        *sizes, _shared, stream, values, _extra = arguments
        self._current()
        if function == "scan":
            return _scan(sizes[0], sizes[3], *values[0])
        if min(sizes) < 1:
            raise Refusal(INVALID_VALUE)
        self.launch(stream)

    def cuEventCreate(self, flags):
        event = next(self._handles)
        self._events[event] = self._current(), set()
        return event

    def cuEventRecord(self, event, stream):
        self._event(event)
        self._use(stream)
        if self._stream(stream).device != self.device():
            raise Refusal(INVALID_HANDLE)
        graph = self.captures.get(int(stream))
        self._captured_events[event] = graph
        if graph:
            self._captured_events[event] = graph, self._last_nodes[int(stream)]
        else:
            self.wait_for(stream, set())  # On the default stream, this orders the blocking ones.
            self._events[event] = self.device(), self.on_stream(stream)

    def cuEventQuery(self, event):
        if not all(work.done for work in self._asked_event(event)):
            raise Refusal(NOT_READY)

    def cuEventSynchronize(self, event):
        self._wait_on_host(self._asked_event(event))

    # The rest is shared by those.

    def _stream(self, handle):
        handle = int(handle)
        if handle <= LEGACY:
            return self._legacy[self.device()]
        if handle == PER_THREAD:
            own = vars(self._thread).setdefault("streams", {})
            if self.device() not in own:
                own[self.device()] = Stream(self.device(), True)
                self._blocking.append(own[self.device()])
                self._per_thread.add(own[self.device()])
            return own[self.device()]
        if handle not in self._streams:
            self.misuses.append(f"used the stream {handle:#x}, which does not exist")
            raise Refusal(INVALID_HANDLE)
        return self._streams[handle]

    def _is_alive(self, stream):
        return stream in self._per_thread or stream in self._streams.values()

    def _is_busy(self, stream):
        return any(not work.done for work in stream.behind)

    def _blocking_captures(self):
        streams = {handle: self._stream(handle) for handle in self.captures}
        here = (h for h, s in streams.items() if s.is_blocking and s.device == self.device())
        return [self.captures[handle] for handle in here]

    def _use(self, stream):
        if int(stream) <= LEGACY:
            self._break(self._blocking_captures(), CAPTURE_IMPLICIT)

    def _refuse_if_capturing(self, stream):
        if int(stream) in self.captures:
            self._break([self.captures[int(stream)]], CAPTURE_UNSUPPORTED)

    def _asked(self, stream):
        self._use(stream)
        self._refuse_if_capturing(stream)
        self.refuse_if_strict()
        return self.on_stream(stream)

    def _event(self, event, any_device=False):
        if event not in self._events or not (
            any_device or self._events[event][0] == self._current()
        ):
            self.misuses.append("used an event of another context")
            raise Refusal(INVALID_HANDLE)
        return self._events[event][1]

    def _asked_event(self, event):
        works = self._event(event)
        if self._captured_events.get(event):
            self._break([self._captured_events[event][0]], CAPTURED_EVENT)
        self.refuse_if_strict()
        return works

    def _wait_on_host(self, works):
        pending = [work for work in works if not work.done]
        self.host_waits += bool(pending)
        for work in pending:
            work.was_waited_for = True
        self.finish(pending)

    def _call_back(self, callback):
        """Run a stream callback on a thread that Python did not start, as the driver does."""
        ended = threading.Event()

        def run():
            self._thread.is_in_callback = True
            try:
                callback()
            finally:
                ended.set()

        is_locked = self.lock._is_owned()
        state = self.lock._release_save() if is_locked else None
        _thread.start_new_thread(run, ())
        ended.wait()
        if is_locked:
            self.lock._acquire_restore(state)


def _scan(count, threads, table, answers):
    """What the kernel in `bridges._checking.scan` does, at once."""
    for place, (start, length) in enumerate((ctypes.c_uint64 * 2 * count).from_address(table)):
        if set(ctypes.string_at(start, min(length, threads))) != {0xA5}:
            ctypes.memset(answers + place, 1, 1)
