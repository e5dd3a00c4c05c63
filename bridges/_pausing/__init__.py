"""Moving all that the process has on its cards to the host, and back."""
