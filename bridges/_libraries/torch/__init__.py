"""PyTorch: drawing on its allocator, or letting it draw on the driver's pool."""
