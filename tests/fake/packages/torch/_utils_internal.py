"""As in PyTorch, this is imported before the allocator's settings are read."""
