"""Held regions that the GPU may still touch: those behind a fence, and those that a graph keeps."""

from __future__ import annotations

from collections import OrderedDict, deque
from typing import Any

from bridges._cuda.graphs import GraphLife
from bridges._engine.source import Region


class Batch:
    """Regions that were freed before one fence."""

    __slots__ = ("barred", "fence", "regions")

    def __init__(self, fence: Any, regions: list[Region]) -> None:
        self.fence = fence
        self.regions = regions
        self.barred = False  # A barrier has freed all that it can, and the rest needs the fence.


class FenceQueue:
    """The engine's lock guards this."""

    def __init__(self) -> None:
        self.unfenced: list[Region] = []
        self.unfenced_bytes = 0
        self.batches: deque[Batch] = deque()  # The oldest comes first.
        self.fenced_bytes = 0

    def add(self, region: Region) -> None:
        self.unfenced.append(region)
        self.unfenced_bytes += region.size

    def pop_unfenced(self, place: int) -> Region:
        region = self.unfenced.pop(place)
        self.unfenced_bytes -= region.size
        return region

    def seal(self, fence: Any) -> None:
        """Make a batch of all that is unfenced. `fence` must have been recorded after the frees."""
        self.batches.append(Batch(fence, self.unfenced))
        self.unfenced = []
        self.fenced_bytes += self.unfenced_bytes
        self.unfenced_bytes = 0

    def pop_fenced(self, batch: Batch) -> Region:
        region = batch.regions.pop()
        self.fenced_bytes -= region.size
        return region

    def regions(self) -> list[Region]:
        return self.unfenced + [region for batch in list(self.batches) for region in batch.regions]

    def recount(self) -> None:
        if self.batches and self.batches[-1].regions is self.unfenced:  # `seal` was interrupted.
            self.unfenced = []
        self.unfenced_bytes = sum([region.size for region in self.unfenced])
        self.fenced_bytes = sum([region.size for region in self.regions()]) - self.unfenced_bytes


class KeptByGraphs:
    """Each region is listed under one graph that needs it. The engine's lock guards this."""

    def __init__(self) -> None:
        self.by_graph: OrderedDict[GraphLife, list[Region]] = OrderedDict()

    def add(self, graph: GraphLife, region: Region) -> None:
        self.by_graph.setdefault(graph, []).append(region)

    def return_to(self, waiting: FenceQueue, most_graphs: int) -> None:
        """Ask that many graphs, in turn, whether they are gone, and move what those kept."""
        for _ in range(min(most_graphs, len(self.by_graph))):
            graph = next(iter(self.by_graph))
            if graph.over():
                regions = self.by_graph[graph]
                while regions:
                    waiting.add(regions.pop())
                del self.by_graph[graph]
            else:
                self.by_graph.move_to_end(graph)

    def regions(self) -> list[Region]:
        return [region for regions in list(self.by_graph.values()) for region in regions]
