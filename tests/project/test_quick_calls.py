"""The compiled calls of the driver pass and return what cuda-bindings' own functions do."""

import subprocess

import pytest

from tests.support import run

DRIVER = r"""
#include <stdio.h>
#include <string.h>
typedef unsigned int n;
static int mode;
static int context(void **it) { *it = (void *)0x7f0012345678; return 0; }
static int exchange(int *it) { int before = mode; mode = *it; *it = before; return 0; }
static int capturing(void *stream, int *it) { *it = 1; return stream == (void *)1 ? 906 : 0; }
static int launch(void *f, n x, n y, n z, n w, n h, n d, n shared, void *s, void *v, void *e) {
    printf("%p %u %u %u %u %u %u %u %p %p %p\n", f, x, y, z, w, h, d, shared, s, v, e);
    fflush(stdout);
    return !x;
}
int cuGetProcAddress_v2(const char *name, void **it, int version, long flags, int *status) {
    *it = !strcmp(name, "cuCtxGetCurrent") ? (void *)context
        : !strcmp(name, "cuThreadExchangeStreamCaptureMode") ? (void *)exchange
        : !strcmp(name, "cuStreamIsCapturing") ? (void *)capturing
        : !strcmp(name, "cuLaunchKernel") ? (void *)launch : 0;
    return 0;
}
"""
CALLS = """
import sys
from cuda.bindings import driver
from bridges._cuda import api
cu = api._quick_forms_of(driver) if sys.argv[1] == "quick" else driver
assert (cu is driver) == (sys.argv[1] != "quick")
earlier = cu.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode(2))
results = [earlier, cu.cuThreadExchangeStreamCaptureMode(earlier[1]), cu.cuCtxGetCurrent()]
results += [cu.cuStreamIsCapturing(1 << 40), cu.cuStreamIsCapturing(1)[:1]]
for x in (2**31 + 1, 0):
    results.append(cu.cuLaunchKernel(1 << 41, x, 2, 3, 4, 5, 6, 7, 1 << 42, 1 << 43, 0))
print([[*map(int, result)] for result in results])
"""


@pytest.mark.compiled
def test_they_agree_on_a_driver_that_prints_its_arguments(tmp_path):
    (tmp_path / "driver.c").write_text(DRIVER)
    command = "cc -shared -fPIC driver.c -Wl,-soname,libcuda.so.1 -o libcuda.so.1"
    subprocess.run(command.split(), cwd=tmp_path, check=True)
    env = {"LD_LIBRARY_PATH": str(tmp_path)}
    theirs, ours = (run("-c", CALLS, way, env=env) for way in ("bindings", "quick"))
    assert (ours.stdout, ours.stderr) == (theirs.stdout, "")
    assert ours.stdout.endswith(
        f"[[0, 0], [0, 2], [0, {0x7F0012345678}], [0, 1], [906], [0], [1]]\n"
    )
