"""The command line of `perseus`."""

from __future__ import annotations

import argparse
import io
import math
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from perseus import __version__
from perseus.alias import imports, switch
from perseus.check import in_job, report
from perseus.report import command as report_command
from perseus.status import command as status


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0 and up to 86400")
    return seconds


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="perseus", description="Checks Perseus, and looks into its jobs."
    )
    parser.add_argument("-v", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    check = commands.add_parser(
        "check", help="test this installation or, under a launcher, a job's hosts and their links"
    )
    check.add_argument("--local", action="store_true", help="ignore the launcher's variables")
    check.add_argument(
        "--timeout",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="how long each step may take (default: %(default)g)",
    )

    watch = commands.add_parser("status", help="show what the ranks of your jobs are doing")
    watch.add_argument("--stacks", action="store_true", help="add each rank's Python stacks")
    watch.add_argument("--json", action="store_true", help="print JSON, for scripts")
    watch.add_argument("--once", action="store_true", help="do not keep updating the table")
    watch.add_argument(
        "--timeout",
        type=_seconds,
        default=4.0,
        metavar="SECONDS",
        help="how long to wait for a rank's answer (default: %(default)g)",
    )

    page = commands.add_parser("report", help="write a page on where a timeline's steps spend time")
    page.add_argument("trace", type=Path, metavar="TRACE", help="the file of PERSEUS_TIMELINE")
    page.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="the page (default: beside the trace)"
    )

    alias = commands.add_parser("alias", help="make `import horovod` give Perseus")
    actions = alias.add_subparsers(dest="action", required=True)
    enable = actions.add_parser("enable", help="turn the alias on in this Python environment")
    enable.add_argument("--user", action="store_true", help="write to the user's site-packages")
    actions.add_parser("disable", help="turn it off")
    actions.add_parser("status", help="say whether it is on")
    actions.add_parser("path", help="print the folder that turns it on in PYTHONPATH")
    return parser


def _alias(parsed: argparse.Namespace) -> str:
    if parsed.action == "enable":
        return switch.enable(parsed.user)
    if parsed.action == "disable":
        return switch.disable()
    return switch.status() if parsed.action == "status" else str(imports.FOLDER)


def main(arguments: Sequence[str] | None = None) -> int:
    parsed = _parser().parse_args(arguments)
    shows_names = parsed.command in ("status", "report")  # which may be in any script
    if shows_names and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if parsed.command == "check":
            if not parsed.local and (launch := in_job.launch()):
                return 0 if in_job.run(launch.rank, parsed.timeout) else 1
            return 0 if report.run(parsed.timeout) else 1
        if parsed.command == "status":
            return 0 if status.run(parsed.stacks, parsed.json, parsed.once, parsed.timeout) else 1
        if parsed.command == "report":
            return 0 if report_command.run(parsed.trace, parsed.output) else 1
        print(_alias(parsed))
    except switch.AliasError as error:
        print(f"perseus alias: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # Python would try again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return 0
