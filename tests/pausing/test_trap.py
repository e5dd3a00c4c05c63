"""A segmentation fault while the process is paused. Each test has a process of its own."""

import signal

import pytest

from tests.support import ACTIVATE, run

pytestmark = pytest.mark.fake
FAULT = f"""{ACTIVATE}
import bridges, ctypes, cupy, mmap
bridges.install()
array, page, libc = cupy.ndarray(10), mmap.mmap(-1, 4096), ctypes.CDLL(None)
page[:2] = b"ok"
start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(page)))
fake.failure = lambda name: "Restore" in name and libc.mprotect(start, 4096, mmap.PROT_READ)
libc.mprotect(start, 4096, 0)
bridges.pause()
"""


def test_a_call_that_reads_a_page_which_has_gone_resumes_even_with_the_gil_held():
    done = run("-c", f"{FAULT}print(page[:2])")
    assert (done.returncode, done.stdout) == (0, "b'ok'\n") and "Resumed" in done.stderr


def test_any_other_fault_ends_the_process_through_its_own_handler():
    done = run("-X", "faulthandler", "-c", f"{FAULT}ctypes.string_at(8)")
    assert done.returncode == -signal.SIGSEGV and "Fatal Python error" in done.stderr


@pytest.mark.parametrize(
    ("steps", "has_traceback"),
    [
        ("faulthandler.enable(); bridges.resume()", True),
        ("faulthandler.enable(); bridges.resume(); faulthandler.disable()", False),
        ("os.fork() and os.wait() and os.abort()", False),
    ],
)
def test_a_real_fault_does_not_hang_under_a_later_handler_or_in_a_child(steps, has_traceback):
    done = run("-c", f"{FAULT}import faulthandler, os\n{steps}\nctypes.string_at(8)", timeout=60)
    assert done.returncode < 0 and ("Fatal Python error" in done.stderr) == has_traceback
