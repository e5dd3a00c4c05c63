"""What knows nothing of GPUs: the lock, interrupts, sizes and the names of packages."""
