"""Pickles from the first release name this module as the home of these classes."""

from bridges._reports.snapshot import BlockRecord, Group, HeapStats, LibraryRecord, Snapshot

__all__ = ["BlockRecord", "Group", "HeapStats", "LibraryRecord", "Snapshot"]
