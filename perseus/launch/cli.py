"""The command line of perseusrun."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from perseus import __version__
from perseus.launch import local


def _rank_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="perseusrun",
        usage="%(prog)s -np N [--] COMMAND...",
        description="Runs N ranks of a command on this host.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "-np", "--num-proc", type=_rank_count, required=True, metavar="N", help="how many ranks"
    )
    parser.add_argument("-v", "--version", action="version", version=__version__)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what each rank runs")
    parsed = parser.parse_args(arguments)
    command = parsed.command[1:] if parsed.command[:1] == ["--"] else parsed.command
    if not command:
        parser.error("no command to run")
    try:
        return local.run(command, parsed.num_proc)
    except OSError as error:
        print(f"perseusrun: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
