"""CuPy: its allocator, and the calls on its memory pools that users rely on."""
