"""Pickles from version 0.1.0 name this module as the home of these classes."""

from bridges._reports.snapshot import BlockRecord, Group, HeapStats, LibraryRecord, Snapshot

__all__ = ["BlockRecord", "Group", "HeapStats", "LibraryRecord", "Snapshot"]
