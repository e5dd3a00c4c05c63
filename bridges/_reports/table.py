"""What a report says, apart from how it is drawn. Every cell is plain text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

MOST_ROWS = 12
_FIGURE = re.compile(r"(-?[\d,.]+( \w+)?|unknown|none)?")


class Table(NamedTuple):
    title: str
    columns: tuple[str, ...] = ()
    rows: Sequence[tuple[str, ...]] = ()
    notes: Sequence[str] = ()
    bar: Sequence[tuple[str, int]] = ()  # The parts of the card, with their bytes.

    def is_numeric(self, column: int) -> bool:
        return column > 0 and all(_FIGURE.fullmatch(row[column]) for row in self.rows)

    def shortened(self) -> Table:
        """Keep the first rows, and say in a note how many were left out."""
        extra = len(self.rows) - MOST_ROWS
        if extra <= 0:
            return self
        return self._replace(
            rows=self.rows[:MOST_ROWS], notes=[f"And {extra:,} more.", *self.notes]
        )
