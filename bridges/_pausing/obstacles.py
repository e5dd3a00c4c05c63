"""What keeps a process from pausing. The driver may leave it broken if it finds one itself."""

from __future__ import annotations

from bridges._base import host
from bridges._base.sizes import MIB, pretty
from bridges._cuda import api, checkpoint, graphs, memory
from bridges._cuda.context import gpus
from bridges._cuda.streams import LEGACY
from bridges._libraries import raw_calls
from bridges._pool.library import registry
from bridges._pool.streams import is_any_capturing
from bridges.errors import DriverError, StateError

_HOST_MARGIN = 256 * MIB
_SMALLEST_BLOCK, _PAGE_BYTES = 512, 2 * MIB


def refusal(cause: str, remedy: str) -> StateError:
    return StateError(f"this process cannot pause, since {cause}. {remedy}")


def check_driver() -> None:
    if api.version() < checkpoint.LEAST_VERSION:
        raise refusal("the NVIDIA driver is older than 570", "Update the driver.")
    try:
        checkpoint.ask_state()
    except DriverError as error:
        remedy = "It needs Linux on x86-64, and no sandbox that forbids the driver's checkpoint."
        raise refusal(f"the driver does not allow it here ({error})", remedy) from None


def check_work(devices: list[int]) -> None:
    """This comes before any wait for the GPU."""
    for device in devices:
        with gpus[device].current():
            if is_any_capturing() or graphs.is_capturing(LEGACY):
                raise refusal("a graph is being captured", "Pause after the capture has ended.")
    if any(library.may_wait_for_peers() for library in tuple(registry.values())):
        raise refusal("it is in a process group", "First call destroy_process_group().")


def check_memory(devices: list[int], nbytes: int) -> None:
    """This comes after a trim, so that what the program has dropped is not in the way."""
    with gpus[devices[0]].current():
        if _has_managed_memory():
            raise refusal("it has managed memory", "Drop those arrays, and use plain ones.")
        if raw_calls.has_shared_memory():
            remedy = "Drop the arrays that were shared, and close the handles that were opened."
            raise refusal("it shares GPU memory with another process", remedy)
    if nbytes + _HOST_MARGIN > (room := host.available_bytes()):
        cause = f"its {pretty(nbytes)} would not fit in the {pretty(room)} that the host has for it"
        raise refusal(cause, "Drop some arrays, or ask for more host memory.")


def _has_managed_memory() -> bool:
    """Whoever has allocated it, it is a mapping of this device file. Small blocks share a page."""
    for start, end, _, file in host.mappings():
        if file == "nvidia-uvm":
            step = _SMALLEST_BLOCK if end - start <= _PAGE_BYTES else _PAGE_BYTES
            if any(map(memory.is_managed, range(start, end, step))):
                return True
    return False
