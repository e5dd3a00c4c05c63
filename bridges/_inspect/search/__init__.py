"""Searching a program's objects for GPU memory, without changing any of them."""
