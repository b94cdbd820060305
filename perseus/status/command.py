"""Prints the status once, or keeps it up to date on a terminal."""

from __future__ import annotations

import dataclasses
import json
import shutil
import sys
import time
from collections.abc import Sequence

from perseus.status import client, table

_REFRESH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[J"
_LINES_BESIDE_RANKS = 4  # of each job


def _show(jobs: Sequence[client.Job], room: int | None = None) -> list[str]:
    lines = [line for job in jobs for line in ("", *table.table(job, room), *table.stacks(job))]
    return lines[1:]


def _watch(jobs: Sequence[client.Job], seconds: float) -> None:
    while jobs:
        columns, height = shutil.get_terminal_size()
        room = max(height // len(jobs) - _LINES_BESIDE_RANKS, 1)
        print(_CLEAR_SCREEN + "\n".join(line[:columns] for line in _show(jobs, room)), flush=True)
        time.sleep(_REFRESH_SECONDS)
        jobs = client.ask_all(False, seconds)
    print("No job is running any more.")


def run(wants_stacks: bool, as_json: bool, once: bool, seconds: float) -> bool:
    """Returns whether there is a job."""
    jobs = client.ask_all(wants_stacks, seconds)
    if as_json:
        print(json.dumps({"jobs": list(map(dataclasses.asdict, jobs))}, indent=2), flush=True)
    elif not jobs:
        print("perseus status: no job of this user is running on this host", file=sys.stderr)
    elif once or wants_stacks or not sys.stdout.isatty():
        print("\n".join(_show(jobs)), flush=True)
    else:
        _watch(jobs, seconds)
    return bool(jobs)
