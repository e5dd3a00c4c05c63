"""numba-cuda and numba-cuda-mlir, from the same code."""
