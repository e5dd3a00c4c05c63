"""The fake driver's functions for graphs. One handle stands for a graph and for its executable."""

import ctypes
import functools
import threading

from tests.fake.hardware import (
    CAPTURE_IMPLICIT,
    CAPTURE_INVALIDATED,
    CAPTURE_UNSUPPORTED,
    Refusal,
)

GLOBAL, THREAD_LOCAL, RELAXED = 0, 1, 2


class GraphCalls:
    def refuse_if_strict(self):
        """An allocation, a query or a wait breaks a strict capture, unless the thread opts out."""
        ours, thread = getattr(self._thread, "mode", GLOBAL), threading.get_ident()
        graphs = [(graph, self._graphs[graph]) for graph in self.captures.copy().values()]
        own = [g for g, it in graphs if it["thread"] == thread and it["mode"] != RELAXED]
        others = [g for g, it in graphs if it["mode"] == GLOBAL == ours]
        self._break(own + others if ours != RELAXED else [], CAPTURE_UNSUPPORTED)

    def _break(self, graphs, status):
        for graph in graphs:
            self._graphs[graph]["broken"] = True
        if graphs:
            raise Refusal(status)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        before, self._thread.mode = getattr(self._thread, "mode", GLOBAL), int(mode)
        return self.cu.CUstreamCaptureMode(before)

    def cuStreamBeginCapture(self, stream, mode):
        self._stream(stream)
        graph = self.captures[int(stream)] = next(self._handles)
        began = {"thread": threading.get_ident(), "mode": RELAXED if mode is None else int(mode)}
        self._graphs[graph] = {"broken": False, "users": 1, "destructors": [], "nodes": {}} | began
        self._last_nodes[int(stream)] = []

    def cuStreamIsCapturing(self, stream):
        self._stream(stream)
        if int(stream) <= 1 and self._blocking_captures():
            raise Refusal(CAPTURE_IMPLICIT)
        return int(int(stream) in self.captures)

    def cuStreamGetCaptureInfo(self, stream):
        graph, last_nodes = self.captures.get(int(stream)), self._last_nodes.get(int(stream))
        return self.cuStreamIsCapturing(stream), graph or 0, graph, last_nodes

    def capture_node(self, stream):
        node = next(self._handles)
        self._graphs[self.captures[stream]]["nodes"][node] = self._last_nodes[stream]
        self._last_nodes[stream] = [node]

    def join_capture(self, stream, event):
        """Waiting for an event that was recorded in a capture forks that capture, or joins it."""
        self.captures[stream], nodes = self._captured_events[event]
        self._last_nodes[stream] = [*{*self._last_nodes.get(stream, ()), *nodes}]

    def cuGraphGetNodes(self, graph):
        return [], len(self._graphs[graph]["nodes"])

    def cuStreamEndCapture(self, stream):
        graph = self.captures[int(stream)]
        for member in [member for member, its in self.captures.items() if its == graph]:
            del self.captures[member], self._last_nodes[member]
        if self._graphs[graph]["broken"]:
            self.cuGraphDestroy(graph)
            raise Refusal(CAPTURE_INVALIDATED)
        return graph

    def cuUserObjectCreate(self, argument, destructor, references, flags):
        return functools.partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(int(destructor)), argument)

    def cuGraphRetainUserObject(self, graph, destructor, count, flags):
        self._graphs[graph]["destructors"].append(destructor)

    def cuGraphInstantiate(self, graph, flags):
        self._graphs[graph]["users"] += 1
        return graph

    def cuGraphLaunch(self, graph, stream):
        assert self._graphs[graph]["users"]

    def cuGraphDestroy(self, graph):
        state = self._graphs[graph]
        state["users"] -= 1
        for destructor in state["destructors"] if not state["users"] else ():
            destructor()

    cuGraphExecDestroy = cuGraphDestroy
