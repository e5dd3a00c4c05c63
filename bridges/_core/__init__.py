"""Only the name under which version 0.1.0 pickled its snapshots."""
