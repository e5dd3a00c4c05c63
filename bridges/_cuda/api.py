"""Starting the driver, checking its answers, and finding the current device."""

from __future__ import annotations

import importlib.util
import inspect
import os
from typing import Any

from bridges._base.sizes import whole
from bridges.errors import BridgesError, DriverError, MissingPackageError, StateError

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, NOT_READY = 1, 2, 100, 600
CAPTURE_IMPLICIT = 906
_QUICK = "bridges._cuda.quick"

cu: Any = None  # This is `cuda.bindings.driver`, once CUDA has started.
quick: Any = None  # This has quicker forms of a few functions of `cu`, or else is `cu` itself.
device_count = 0  # This is 0 until CUDA has started, and again in a forked child.
is_paused = False  # While this is set, any use of `cu` or `quick` resumes the process.
_started_by = 0


def start() -> None:
    """Start CUDA. This creates no context."""
    global cu, quick, device_count, _started_by
    if device_count:
        return
    if _started_by:
        raise StateError(
            f"this process was forked from process {_started_by} after CUDA had started there, "
            'and CUDA does not survive a fork. Use multiprocessing\'s "spawn" start method.'
        )
    driver, status = _ask_driver("cuInit", 0)
    if status == NO_DEVICE:
        raise StateError(
            "the NVIDIA driver sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    if status:
        raise StateError(
            f"the NVIDIA driver did not start ({status.name}). Check nvidia-smi; if this process "
            'was forked after CUDA was used, use multiprocessing\'s "spawn" start method.'
        )
    cu, quick = driver, _quick_forms_of(driver)
    device_count, _started_by = call("cuDeviceGetCount"), os.getpid()


def _quick_forms_of(driver: Any) -> Any:
    """They need a compiled build. Whoever has replaced the bindings must go on seeing our calls."""
    if inspect.isfunction(driver.cuLaunchKernel) or not importlib.util.find_spec(_QUICK):
        return driver
    return importlib.import_module(_QUICK)


def is_started() -> bool:
    """Whether anyone has started CUDA in this process. Asking does not start it."""
    if not (device_count or _started_by):
        try:
            if _ask_driver("cuDeviceGetCount")[1]:
                return False
        except BridgesError:
            return False
        start()
    return bool(device_count)


def was_ever_started() -> bool:
    return bool(_started_by)


def is_driver_there() -> bool:
    try:
        return not _ask_driver("cuDriverGetVersion")[1]
    except BridgesError:
        return False


def _ask_driver(name: str, *args: Any) -> tuple[Any, Any]:
    """The bindings, and the status of one call that needs no running CUDA."""
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise MissingPackageError(
            "bridges needs cuda-bindings: pip install cuda-bindings"
        ) from error
    try:
        return driver, getattr(driver, name)(*args)[0]
    except RuntimeError as error:
        raise StateError(
            "no NVIDIA driver was found (libcuda did not load). bridges needs an NVIDIA GPU and "
            "its driver; in a container, pass the GPU in with --gpus all."
        ) from error


def forked() -> None:
    global device_count
    device_count = 0


def call(name: str, *args: Any) -> Any:
    """Call the driver and return its result. Exhaustion raises a plain MemoryError."""
    status, *results = getattr(cu, name)(*args)
    if status:
        raise failure(name, status)
    return results[0] if len(results) == 1 else results


def failure(name: str, status: Any) -> Exception:
    if status == OUT_OF_MEMORY:
        return MemoryError(f"{name} ran out of memory")
    error = DriverError(f"{name} failed with {status.name}")
    error.status = int(status)
    return error


def current_device() -> int:
    """The calling thread's device; 0 where it has chosen none, as in CuPy and Numba."""
    if device_count == 1:
        return 0
    start()
    status, device = cu.cuCtxGetDevice()
    return 0 if status else int(device)


def checked_device(device: Any) -> int:
    if device is None:
        return current_device()
    start()
    return whole(getattr(device, "id", device), "device", device_count - 1)


def has_context(device: int) -> bool:
    return bool(call("cuDevicePrimaryCtxGetState", device)[1])


def devices_in_use() -> list[int]:
    """Those that have a context. Asking does not start CUDA."""
    return [device for device in range(device_count) if has_context(device)] if is_started() else []


def version() -> int:
    """The newest CUDA that the driver runs, as 1000 * major + 10 * minor."""
    start()
    return int(call("cuDriverGetVersion"))


def card_bytes(device: int) -> int:
    return int(call("cuDeviceTotalMem", device))


def device_name(device: int) -> str:
    return str(call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode())
