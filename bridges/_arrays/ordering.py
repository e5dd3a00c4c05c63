"""Making the stream that reads an array wait for the stream that wrote it."""

from __future__ import annotations

from bridges._cuda import graphs
from bridges._cuda.context import Gpu, device_of, gpus
from bridges._cuda.streams import LEGACY
from bridges.errors import StateError

_OUTSIDE_THE_GRAPH = (
    "this array is written on a stream that is capturing a CUDA graph, and work on the default "
    "stream would run outside that graph. Use the capturing stream for it."
)


def order(first: int, then: int, device: int, *, only_own_work: bool = False) -> None:
    """Make stream `then` wait for what is on stream `first`, or raise if no wait is legal.

    A default stream is that of `device`, and any other may be of another device.
    With `only_own_work`, a default `first` does not make one blocking stream wait for the others.
    """
    first, then = first or LEGACY, then or LEGACY
    if first == then:
        return
    gpu = gpus[device]
    with gpu.current():
        home_of_first = gpus[device_of(first)]
        if first != LEGACY and graphs.is_capturing(first):
            # While a blocking stream captures, CUDA itself refuses all work on the default one.
            if then != LEGACY:
                gpu.link(first, then)
            elif not graphs.is_capturing(LEGACY):
                raise StateError(_OUTSIDE_THE_GRAPH)
        elif graphs.is_capturing(then):
            _wait_on_host(home_of_first, first)  # A graph cannot wait for work outside it.
        elif home_of_first is not gpu:
            with home_of_first.current():
                event = home_of_first.record(first)
            gpu.make_wait(then, event)
            home_of_first.spare_events.append(event)
        elif first == LEGACY and graphs.is_capturing(LEGACY):
            gpu.make_wait(then, event := gpu.record(LEGACY))
            gpu.spare_events.append(event)
        elif not (only_own_work and first == LEGACY and gpu.is_blocking(then)):
            gpu.link(first, then)


def _wait_on_host(gpu: Gpu, stream: int) -> None:
    with gpu.working():
        gpu.wait(event := gpu.record(stream))
    gpu.spare_events.append(event)
