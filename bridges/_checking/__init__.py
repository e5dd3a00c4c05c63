"""The checking mode: guard bytes around blocks, and the faults that they show."""
