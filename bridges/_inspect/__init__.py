"""What holds the memory: recording that, and reports that are pure functions of the records."""
