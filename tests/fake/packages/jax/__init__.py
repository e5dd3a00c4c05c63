"""As much of JAX as starts its backend. The real one is tested on a GPU."""

import os

from jaxlib import xla_client

from jax._src import xla_bridge


def devices(**configured):
    """The arguments stand for the options that JAX adds, by default or from its configuration."""
    if not xla_bridge._backends:
        options = {"allocator": os.getenv("XLA_PYTHON_CLIENT_ALLOCATOR", "default")}
        if value := os.getenv("XLA_PYTHON_CLIENT_PREALLOCATE"):
            options["preallocate"] = value != "false"
        if value := os.getenv("XLA_CLIENT_MEM_FRACTION"):
            options["memory_fraction"] = float(value)
        options |= configured
        xla_bridge._backends["cuda"] = xla_client.make_c_api_client("cuda", options, None)
    return xla_bridge._backends["cuda"]
