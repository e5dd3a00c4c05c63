"""A hostile stand-in for the CUDA driver, under the real Numba, CuPy, RMM and cuda.core.

It recycles addresses at once, finishes stream work only on command, has two devices and injects
failures. The parts of those libraries that reach CUDA from compiled code are replaced as well.
"""

import functools
import sys
from pathlib import Path

import wrapt

from tests.fake import libraries
from tests.fake.driver import Driver


@functools.cache
def activate():
    """Fake each library as it is imported. Must come before any of them is used."""
    driver = Driver()
    for module, fake in libraries.FAKES.items():
        wrapt.register_post_import_hook(functools.partial(fake, driver), module)
        # With BRIDGES_POOL set, bridges has hooks there already, and they must find the fakes.
        hooks = wrapt.importer._post_import_hooks.get(module) or []
        hooks[:] = [*hooks[-1:], *hooks[:-1]] if module not in sys.modules else hooks
    return driver


def add_packages():
    """Let `import torch` and `import jax` find stand-ins, since the real ones need a real GPU."""
    sys.path.insert(0, str(Path(__file__).parent / "packages"))
