"""`bridges doctor`."""

from __future__ import annotations

import argparse

from bridges._api import checkup
from bridges._cli.console import progress
from bridges._reports import text


def main(_: argparse.Namespace) -> int:
    with progress("Checking the driver, the packages and each pool"):
        checks = checkup.run()
    print(text.render([checkup.table(checks)]))
    return int(any(check.verdict == checkup.FAILED for check in checks))
