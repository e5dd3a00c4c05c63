"""Reports are functions of records, and users' text stays text."""

import dataclasses
import html.parser

import pytest

from bridges._inspect import tables
from bridges._inspect.records import Holder, Trace
from bridges._reports import html as html_report
from bridges._reports import text
from bridges._reports.snapshot import BlockRecord, Group, HeapStats, LibraryRecord, Snapshot
from bridges._reports.table import Table
from tests.support import GIB

NOW = Snapshot(
    pool="rmm",
    device=1,
    live_bytes=7 * GIB,
    held_bytes=GIB,
    reserved_bytes=10 * GIB,
    peak_bytes=9 * GIB,
    blocks=(BlockRecord(256, 4 * GIB, "cupy", 1, None), BlockRecord(512, GIB, "numba", 2, None)),
    libraries={"torch": LibraryRecord(False, False, False, "it keeps its own cache")},
    native_bytes=2 * GIB,
    card_free_bytes=5 * GIB,
    card_total_bytes=16 * GIB,
    nrt=HeapStats(5, 3, 2, 2),
)
HOSTILE = "d['<script>[bold red]x[/] :smile: &amp;\x1b[2J\n']"


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("show", [str, lambda now: Page(now._repr_html_()).text])
def test_a_snapshot_accounts_for_the_whole_card(show):
    shown = show(NOW)
    for part in (
        *("GPU 1, rmm pool", "live 7.0 GiB", "held 1.0 GiB", "idle 2.0 GiB", "other 1.0 GiB"),
        *("free 5.0 GiB", "native (not attributed)", "torch is not on the pool", "2 not freed"),
    ):
        assert part in shown
    assert shown.index("cupy") < shown.index("numba")
    unknown = show(dataclasses.replace(NOW, reserved_bytes=None))
    assert "reserved unknown" in unknown and "idle" not in unknown


def test_snapshots_of_two_devices_do_not_subtract():
    with pytest.raises(ValueError, match="GPU 1 and GPU 0"):
        NOW - dataclasses.replace(NOW, device=0)


@pytest.mark.parametrize(
    "parts",
    [
        tables.holders([Holder(HOSTILE, 8, "cupy", (HOSTILE,))]),
        tables.trace(Trace(8, (Group("cupy", HOSTILE, 8, 1),), (), (), 0, None)),
        [Table(HOSTILE, notes=[HOSTILE])],
        [tables.cluster({HOSTILE: NOW})],
    ],
)
def test_names_and_paths_stay_text(parts):
    assert HOSTILE.replace("\x1b", "\\x1b").replace("\n", "\\n") in text.render(parts)
    page = Page(html_report.page(HOSTILE, html_report.render(parts)))
    assert "script" not in page.tags and page.text.count(HOSTILE) > 2 - len(parts[0].rows)
