"""The pool: one device's blocks, the streams that may touch them, graphs, and recovery."""
