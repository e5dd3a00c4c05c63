"""One unchanged script with two workers that use every library, under `bridges run` with a cap."""

import re

import pytest

from tests.cli.test_cli import command
from tests.support import MIB

JOB = """
import multiprocessing

def work(barrier):
    import cupy, jax.numpy as jnp, torch, warp as wp
    from numba import cuda
    def take(nbytes):
        arrays = [cupy.zeros(nbytes, "u1"), cuda.device_array(nbytes, "u1")]
        arrays += [torch.zeros(nbytes, dtype=torch.uint8, device="cuda")]
        return [*arrays, wp.zeros(nbytes, wp.uint8), jnp.zeros(nbytes, "uint8").block_until_ready()]
    take(1 << 10)
    barrier.wait(), barrier.wait()
    arrays = take(512 << 20)
    for more in (cupy.empty, lambda length: torch.empty(2 * length, device="cuda")):
        try:
            arrays.append(more(1 << 27))
        except (MemoryError, torch.OutOfMemoryError):
            print("refused", flush=True)
    barrier.wait(), barrier.wait()

if __name__ == "__main__":
    import pynvml
    pynvml.nvmlInit()
    context = multiprocessing.get_context("spawn")
    barrier, used = context.Barrier(3, timeout=120), []
    workers = [context.Process(target=work, args=[barrier]) for _ in range(2)]
    [worker.start() for worker in workers]
    for _ in range(2):
        barrier.wait()
        used.append(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used)
        barrier.wait()
    [worker.join() for worker in workers]
    print("grew by", used[1] - used[0])
"""


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.warp
def test_it_keeps_to_its_cap_and_its_report_agrees_with_nvml(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    done = command("run", "--process-limit", "3GiB", "--report", "r.html", "job.py", cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.count("refused") == 4, done.stdout + done.stderr
    by_nvml = int(re.search(r"grew by (\d+)", done.stdout)[1])
    peak = float(re.search(r"The job's peak: ([\d.]+) GiB", done.stderr)[1]) * 1024 * MIB
    assert peak == pytest.approx(by_nvml, rel=0.05) and peak == pytest.approx(5120 * MIB, rel=0.05)
    assert "The job" in (tmp_path / "r.html").read_text()
