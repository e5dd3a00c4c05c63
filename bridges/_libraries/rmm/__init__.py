"""RMM, and so cuDF: its resource on each device, and its resources as a source."""
