"""numba-cuda and numba-cuda-mlir, from the same code. All use of their private parts is here."""
