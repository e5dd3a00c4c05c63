"""The fake driver's functions for graphs. One handle stands for a graph and for its executable."""

import ctypes
import functools

from tests.fake.hardware import CAPTURE_IMPLICIT, CAPTURE_INVALIDATED, Refusal


class GraphCalls:
    def cuThreadExchangeStreamCaptureMode(self, mode):
        return mode

    def cuStreamBeginCapture(self, stream, mode):
        graph = self.captures[int(stream)] = next(self._handles)
        self._graphs[graph] = {"broken": False, "users": 1, "destructors": [], "nodes": {}}
        self._last_nodes[int(stream)] = []

    def cuStreamIsCapturing(self, stream):
        if int(stream) <= 1 and any(map(self._blocks, self.captures)):
            raise Refusal(CAPTURE_IMPLICIT)
        return int(int(stream) in self.captures)

    def cuStreamGetCaptureInfo(self, stream):
        last_nodes = self._last_nodes.get(int(stream))
        return self.cuStreamIsCapturing(stream), 0, self.captures.get(int(stream)), last_nodes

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

    def cuGraphNodeGetDependencies(self, node, count=0):
        (nodes,) = (g["nodes"][node] for g in self._graphs.values() if node in g["nodes"])
        return nodes[:count], len(nodes)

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
