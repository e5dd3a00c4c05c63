"""Longer programs whose peak memory is measured. None of them calls `trim()`."""

from __future__ import annotations

import importlib
import random
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from numba import cuda

from bridges._cli.bench import kernels


def train_with_a_cupy_step(sample: Callable[[], None]) -> None:
    """A transformer of four layers learns from batches that CuPy makes and normalizes."""
    torch = importlib.import_module("torch")
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(20):
        batch = cupy.arange(64 * 256 * 512, dtype=np.float32).reshape(64, 256, 512) % 97
        batch = (batch - batch.mean()) / batch.std()
        optimizer.zero_grad()
        model(torch.from_dlpack(batch)).square().mean().backward()
        optimizer.step()
        sample()


def process_growing_images(sample: Callable[[], None]) -> None:
    """Each image is larger than the last, and goes through CuPy, a Numba kernel and CuPy."""
    for side in range(1024, 8193, 128):
        image = cupy.sqrt(cupy.arange(side * side, dtype=np.float32))
        brighter = cuda.device_array(image.size, np.float32)
        kernels.add_one[image.size // 256, 256](brighter, image)
        float((cupy.asarray(brighter) * 0.5).max())
        sample()


def churn_buffers(sample: Callable[[], None], most_live: int) -> None:
    """RMM buffers come and go. Their sizes are spread evenly from 1 KiB to a twentieth of that."""
    rmm, rng = importlib.import_module("rmm"), random.Random(0)
    live: list[Any] = []
    live_bytes = 0
    for _ in range(6000):
        nbytes = int(1024 * (most_live / 20 / 1024) ** rng.random())
        while live_bytes + nbytes > most_live:
            live_bytes -= live.pop(rng.randrange(len(live))).size
        live.append(rmm.DeviceBuffer(size=nbytes))
        live_bytes += nbytes
        sample()
