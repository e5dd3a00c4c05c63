"""Pools, blocks, fences and snapshots. Nothing here knows Numba, CuPy, RMM or PyTorch."""
