"""Each program runs without and with `install()`, and must give the same outcome: the right one."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import MLIR, script

TORCH = "torch", "no torch"
FINISHES, CAPTURED = {"finishes": True}, ["CUDA_SUCCESS"]


def case(name, expected, *arguments, marks=()):
    return pytest.param(name, arguments, expected, marks=marks, id="-".join([name, *arguments]))


CASES = [
    *(
        case(
            "a_waiting_kernel_beside_cupy_arrays",
            FINISHES | {"levels off": True},
            known_as,
            torch,
            marks=pytest.mark.alone,
        )
        for known_as, torch in [
            ("once current", "no torch"),
            ("current elsewhere", "no torch"),
            ("current elsewhere", "torch"),
            ("never current", "torch"),
        ]
    ),
    case("a_waiting_kernel_beside_another_blocking_stream", FINISHES),
    *(case("a_receive_that_waits_for_our_result", FINISHES, torch) for torch in TORCH),
    *(case("a_loader_beside_a_training_step", {"overlaps": True}, torch) for torch in TORCH),
    case("temporaries_inside_defer_cleanup", FINISHES, "torch"),
    case("a_library_captures_while_arrays_are_freed", CAPTURED, "0", "blocking"),
    case("a_library_captures_while_arrays_are_freed", CAPTURED, "1", "non-blocking"),
    *(case("a_bare_capture_of_cupys_stream", CAPTURED, mode) for mode in "012"),
    case("a_thread_allocates_and_then_calls_the_driver", ["CUDA_SUCCESS"]),
    case("a_tensor_is_dropped_in_a_bare_capture", CAPTURED),
    # numba-cuda-mlir raises nothing here, with or without us.
    case("a_kernel_with_no_stream_in_pytorchs_capture", {"is an error": not MLIR}),
    case("a_loader_beside_pytorchs_capture", {"stays small": True}),
    *(
        case("arrays_are_dropped_in_a_stream_callback", {"left": 0, "misuses": []}, t)
        for t in TORCH
    ),
    case(
        "jax_captures_beside_temporaries",
        {"wrong": 0},
        "10000",
        marks=[pytest.mark.gpu, pytest.mark.alone],
    ),
    case("cuda_core_builds_graphs_beside_temporaries", 250, marks=pytest.mark.gpu),
    case(
        "outputs_of_compiled_graphs_go_to_a_side_stream",
        [(step + 2) * (3 if step > 4 and step % 2 else 2) for step in range(10)],
        marks=pytest.mark.gpu,
    ),
]


@pytest.mark.parametrize(("name", "arguments", "expected"), CASES)
def test_the_outcome_is_the_same_without_and_with_install(name, arguments, expected):
    def outcome(options):
        code = f"from tests.rule.programs import main; main(*{[*options, name, *arguments]!r})"
        quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        try:
            return json.loads(script(code, XLA_PYTHON_CLIENT_PREALLOCATE="false", **quiet))
        except AssertionError as error:
            return str(error)

    with ThreadPoolExecutor(2) as threads:
        without, with_us = threads.map(outcome, ([], ["--install"]))
    assert without == expected, f"Without install(): {without}"
    assert with_us == expected, f"With install(): {with_us}"
