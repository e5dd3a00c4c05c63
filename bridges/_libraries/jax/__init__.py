"""JAX: its allocator's settings, and measuring what it has."""
