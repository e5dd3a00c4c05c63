"""The fake driver's functions for graphs. One handle stands for a graph and for its executable."""

import ctypes
import functools

from tests.fake.hardware import CAPTURE_IMPLICIT, CAPTURE_INVALIDATED, Refusal


class GraphCalls:
    def cuThreadExchangeStreamCaptureMode(self, mode):
        return mode

    def cuStreamBeginCapture(self, stream, mode):
        graph = self.captures[int(stream)] = next(self._handles)
        self._graphs[graph] = {"broken": False, "users": 1, "destructors": []}

    def cuStreamIsCapturing(self, stream):
        if int(stream) <= 1 and any(map(self._blocks, self.captures)):
            raise Refusal(CAPTURE_IMPLICIT)
        return int(int(stream) in self.captures)

    def cuStreamGetCaptureInfo(self, stream):
        return self.cuStreamIsCapturing(stream), 0, self.captures.get(int(stream))

    def cuStreamEndCapture(self, stream):
        graph = self.captures.pop(int(stream))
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
