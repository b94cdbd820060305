"""Starts ranks, and collects what they print."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

Starter = Callable[[int, list[str]], list[str]]  # from the number of ranks, and their command

# One thread a rank, and a heap that keeps its pages: page faults would drown everything else.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4294967296",
}


def on_this_host(ranks: int, command: list[str]) -> list[str]:
    return ["mpirun", "-np", str(ranks), *command]


def follow(
    start: Starter, ranks: int, program: str, arguments: Sequence[str], deadline: float
) -> Iterator[dict[str, Any]]:
    """The JSON lines as they come, until the deadline. A wrong result stops the benchmark."""
    command = [sys.executable, str(Path(__file__).with_name(program)), *arguments]
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(
            start(ranks, command),
            env={**os.environ, **ENVIRONMENT, "BENCHMARK_DIRECTORY": directory},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        )
        assert process.stdout
        started, output = time.monotonic(), ""
        timer = threading.Timer(deadline, process.terminate)  # mpirun ends its ranks
        timer.start()
        try:
            for line in process.stdout:
                output += line
                if line.startswith("{"):
                    yield json.loads(line)
            process.wait()
        finally:
            timer.cancel()
            process.terminate()
            process.communicate()
        if time.monotonic() - started >= deadline:
            print(f"{program} was stopped after {deadline:g} seconds", file=sys.stderr)
        elif process.returncode:
            errors.seek(0)
            raise SystemExit(f"{program} failed at {ranks} ranks:\n{output}{errors.read()}")


def launch(
    start: Starter, ranks: int, program: str, arguments: Sequence[str], deadline: float
) -> list[dict[str, Any]]:
    return list(follow(start, ranks, program, arguments, deadline))
