"""Reading the command line."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

import bridges
from bridges._cli.bench import SECTIONS
from bridges.errors import BridgesError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "bridges", description="One stream-safe GPU memory pool for Numba, CuPy, RMM and PyTorch."
    )
    parser.add_argument("--version", action="version", version=bridges.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    commands.add_parser("demo", help="run a mixed computation with and without the bridge")
    commands.add_parser("doctor", help="check the driver, the packages and every pool")

    run = commands.add_parser("run", help="run an unchanged script on the pool", allow_abbrev=False)
    run.add_argument("--pool", help="auto, cupy, rmm, torch, driver or direct")
    run.add_argument("--limit", help='the most that each process\'s pool takes: "8GiB", "80%%"')
    run.add_argument(
        "--process-limit", "--process_limit", help="the same, with its tensors and JAX's arrays"
    )
    run.add_argument("--check", action="store_true", help="find bad indexes and stray writes")
    run.add_argument("--report", metavar="OUT.html", help="also write a report, as one file")
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m")
    run.add_argument(
        "script", nargs=argparse.PARSER, help="the script or module, then its arguments"
    )

    bench = commands.add_parser("bench", help="measure bridges beside its peers")
    bench.add_argument(
        "sections",
        nargs="*",
        type=_section,
        metavar="SECTION",
        help=f"any of {', '.join(SECTIONS)}; by default all that the installed packages allow",
    )
    return parser


def _section(name: str) -> str:
    if name.lower() not in SECTIONS:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(SECTIONS)}")
    return name.lower()


def _with_module_apart(argv: Sequence[str]) -> list[str]:
    """Python takes `-mpackage` as one word. What follows the script's name must not change."""
    words, place = list(argv), 1
    while place < len(words) and words[place].startswith("--") and words[place] != "--":
        place += 1 if "=" in words[place] or words[place] == "--check" else 2
    if place < len(words) and words[place].startswith("-m") and words[place] != "-m":
        words[place : place + 1] = "-m", words[place][2:]
    return words


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(_with_module_apart(sys.argv[1:] if argv is None else argv))
    try:
        return int(importlib.import_module(f"bridges._cli.{arguments.command}").main(arguments))
    except BridgesError as error:
        print(f"bridges {arguments.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        if arguments.command == "run":  # It ends as the script alone would.
            raise
        return 130
